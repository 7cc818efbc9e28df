#include "runtime/io/yaml.h"

#include <yaml-cpp/eventhandler.h>
#include <yaml-cpp/exceptions.h>
#include <yaml-cpp/mark.h>
#include <yaml-cpp/parser.h>

#include <algorithm>
#include <sstream>
#include <vector>

#include "runtime/error.h"
#include "runtime/io/text.h"

namespace shardwise {
namespace {

// With every alias written out. Each value counts as 32 bytes and its text.
constexpr size_t most_yaml_bytes = 64 << 20;
constexpr size_t bytes_of_yaml_value = 32;

// The same number as JSON writes it: 1_000, +1, .5 and 1. are not JSON.
std::string as_json_number(std::string word) {
  std::erase(word, '_');
  if (word.starts_with('+')) word.erase(0, 1);
  const size_t point = word.find('.');
  if (point == std::string::npos) return word;
  if (word.find_first_of("0123456789", point) != point + 1) word.insert(point + 1, "0");
  if (point == (word.starts_with('-') ? 1 : 0)) word.insert(point, "0");
  return word;
}

// What a word without quotes stands for: null, a boolean, a number, or itself.
Json value_of_word(const std::string& word) {
  const std::string lower = lowercase(word);
  if (lower == "null" || word == "~") return nullptr;
  if (lower == "true" || lower == "yes" || lower == "on") return true;
  if (lower == "false" || lower == "no" || lower == "off") return false;
  const bool looks_numeric = word.size() < 400 && word.find_first_not_of("0123456789+-._eE") == std::string::npos &&
                             word.find_first_of("0123456789") < word.find_first_of("_eE");
  const std::string number = looks_numeric ? as_json_number(word) : "";
  return looks_numeric && is_json(number) ? parse_own_json(number) : Json(word);
}

// Builds the values from the parser's events, so that no limit is checked too late.
class YamlBuilder final : public YAML::EventHandler {
 public:
  explicit YamlBuilder(const std::string& source) : source_(source) {}

  YamlDocument take() { return std::move(document_); }

  void OnDocumentStart(const YAML::Mark& mark) override { move_to(mark); }
  void OnDocumentEnd() override {}
  void OnNull(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    move_to(mark);
    add({nullptr, count(0)}, anchor);
  }
  void OnAlias(const YAML::Mark& mark, YAML::anchor_t anchor) override {
    move_to(mark);
    if (!anchored_.contains(anchor)) fail("an alias stands within what it names.");
    count(anchored_.at(anchor).bytes);
    add(anchored_.at(anchor), YAML::NullAnchor);
  }
  void OnScalar(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                const std::string& text) override {
    move_to(mark);
    const bool is_text = tag == "!" || tag == "tag:yaml.org,2002:str" || awaits_key();
    if (!is_text) check_tag(tag, {"int", "float", "bool", "null"});
    if (!is_text && text.starts_with("${"))
      fail(fmt::format("{} is {}, a placeholder that was never filled in.", path(), shown(text)));
    const Json value = is_text ? Json(text) : value_of_word(text);
    if (!value.is_string() && is_outside_lists()) document_.words[path()] = text;
    add({value, count(text.size())}, anchor);
  }
  void OnSequenceStart(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                       YAML::EmitterStyle::value /*style*/) override {
    open(mark, tag, anchor, Json::array());
  }
  void OnMapStart(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor,
                  YAML::EmitterStyle::value /*style*/) override {
    open(mark, tag, anchor, Json::object());
  }
  void OnSequenceEnd() override { close(); }
  void OnMapEnd() override { close(); }

 private:
  struct Node {
    Json value;
    size_t bytes = 0;
    size_t depth = 0;
  };
  struct Level {
    Node node;
    YAML::anchor_t anchor;
    std::optional<std::string> key{};  // that awaits its value
    std::optional<Json> merged{};      // the value of <<
  };

  [[noreturn]] void fail(const std::string& what) const { refuse("{}: line {}: {}", source_, line_, what); }
  void move_to(const YAML::Mark& mark) { line_ = mark.line + 1; }
  bool awaits_key() const { return !levels_.empty() && levels_.back().node.value.is_object() && !levels_.back().key; }
  bool is_outside_lists() const {
    return std::ranges::none_of(levels_, [](const Level& level) { return level.node.value.is_array(); });
  }
  std::string path() const {
    std::string text;
    for (const Level& level : levels_) text += level.key ? (text.empty() ? "" : ".") + *level.key : "";
    return text;
  }

  size_t count(size_t bytes) {
    bytes_ += bytes + bytes_of_yaml_value;
    if (bytes_ > most_yaml_bytes) fail("with its aliases written out, the file has over 64 MiB of values.");
    return bytes + bytes_of_yaml_value;
  }
  void check_depth(size_t depth) const {
    if (levels_.size() + depth > deepest_json)
      fail(fmt::format("it is nested more than {} levels deep.", deepest_json));
  }
  void check_tag(const std::string& tag, std::initializer_list<std::string> known) const {
    const auto is_it = [&](const std::string& name) { return tag == "tag:yaml.org,2002:" + name; };
    if (tag != "?" && std::ranges::none_of(known, is_it))
      fail(fmt::format("the tag {} has no meaning here. Write a plain value.", shown(tag)));
  }

  void open(const YAML::Mark& mark, const std::string& tag, YAML::anchor_t anchor, Json empty) {
    move_to(mark);
    check_tag(tag, {"map", "seq"});
    check_depth(1);
    levels_.push_back({{std::move(empty), count(0), 1}, anchor});
  }

  // As in PyYAML, a mapping's own keys come before those of <<, and an earlier mapping there before a later one.
  void close() {
    Level level = std::move(levels_.back());
    levels_.pop_back();
    const Json merged = level.merged.value_or(Json::array());
    for (const Json& other : merged.is_array() ? merged : Json::array({merged})) {
      if (!other.is_object()) fail("<< takes a mapping, or a list of them.");
      level.node.value.insert(other.begin(), other.end());
    }
    add(std::move(level.node), level.anchor);
  }

  void add_key(const Json& key) {
    Level& level = levels_.back();
    if (!key.is_string()) fail("a key must be a name. A placeholder in braces may have been left here.");
    level.key = key;
    if (level.node.value.contains(*level.key) || (key == "<<" && level.merged))
      fail(fmt::format("the key {} is given twice.", shown(key)));
    if (is_outside_lists()) document_.lines[path()] = line_;
  }

  void add(Node node, YAML::anchor_t anchor) {
    check_depth(node.depth);
    if (anchor != YAML::NullAnchor) {
      count(node.bytes);
      anchored_.insert_or_assign(anchor, node);
    }
    if (levels_.empty()) {
      if (node.value.is_null()) return;
      if (!document_.values.is_null()) fail("the file has a second document, after ---. Give each a file of its own.");
      document_.values = std::move(node.value);
      return;
    }
    Level& level = levels_.back();
    level.node.bytes += node.bytes;
    level.node.depth = std::max(level.node.depth, node.depth + 1);
    if (level.node.value.is_array()) return level.node.value.push_back(std::move(node.value));
    if (!level.key) return add_key(node.value);
    (*level.key == "<<" ? level.merged.emplace() : level.node.value[*level.key]) = std::move(node.value);
    level.key.reset();
  }

  const std::string& source_;
  YamlDocument document_;
  std::vector<Level> levels_;
  std::map<YAML::anchor_t, Node> anchored_;
  size_t bytes_ = 0;
  int line_ = 1;
};

}  // namespace

YamlDocument parse_yaml(std::string_view text, const std::string& source) {
  if (text.find('\0') != std::string_view::npos) refuse("{}: is no text.", source);
  // The parser does not take a CR alone for the end of a line.
  std::string lines(text);
  if (lines.find('\n') == std::string::npos) std::ranges::replace(lines, '\r', '\n');
  std::istringstream stream(lines);
  YamlBuilder builder(source);
  try {
    YAML::Parser parser(stream);
    // Each document takes at least a byte. At a stray comma the parser would report empty ones for ever.
    for (size_t documents = 0; parser.HandleNextDocument(builder); ++documents) {
      if (documents > std::min<size_t>(text.size(), 1000)) refuse("{}: is not valid YAML.", source);
    }
  } catch (const YAML::Exception& error) {
    refuse("{}: line {}: is not valid YAML: {}.", source, error.mark.line + 1, error.msg);
  }
  return builder.take();
}

}  // namespace shardwise
