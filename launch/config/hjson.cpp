#include "launch/config/hjson.h"

#include <algorithm>
#include <vector>

#include "runtime/error.h"

namespace shardwise {
namespace {

// Rewrites the text as strict JSON with the same lines. What it does not understand it leaves for the parser to refuse.
class Rewriter {
 public:
  Rewriter(std::string_view text, const std::string& source) : rest_(text), source_(source) {}

  std::string run() {
    while (!rest_.empty() && nesting_.size() <= deepest_json) {
      if (!skip_blank()) token();
    }
    if (!placeholders_.empty()) throw InputError(placeholders_.substr(1));
    return json_ + (comma_ ? "," : "");
  }

 private:
  struct Level {
    bool object;
    std::string key{};
  };

  std::string_view take(size_t count) {
    const std::string_view taken = rest_.substr(0, count);
    rest_.remove_prefix(taken.size());
    return taken;
  }

  bool skip_blank() {
    size_t length = rest_.find_first_not_of(" \t\r\n");
    if (rest_.starts_with('#') || rest_.starts_with("//")) length = rest_.find_first_of("\r\n");
    if (rest_.starts_with("/*")) {
      if (rest_.find("*/", 2) == std::string_view::npos)
        refuse("{}: a comment that /* opens is never closed.", source_);
      length = rest_.find("*/", 2) + 2;
    }
    for (const char letter : take(length)) {
      new_line_ = new_line_ || letter == '\n' || letter == '\r';
      opened_in_line_ = opened_in_line_ && !new_line_;
      json_ += letter == '\n' ? '\n' : ' ';
    }
    return length > 0;
  }

  void token() {
    const char first = rest_.front();
    const bool after_value = std::exchange(after_value_, false);
    if (first == ',' && after_value) {
      take(1);
      comma_ = true;
      return;
    }
    const bool closes = first == '}' || first == ']';
    if ((std::exchange(comma_, false) || (after_value && new_line_ && !nesting_.empty())) && !closes) json_ += ',';
    const bool is_key = !nesting_.empty() && nesting_.back().object && !std::exchange(after_colon_, first == ':');
    if (closes && !nesting_.empty()) nesting_.pop_back();
    if (first == '{' || first == '[') {
      nesting_.push_back({first == '{'});
      opened_in_line_ = true;
    }
    if (std::string_view("{}[]:,").find(first) != std::string_view::npos) {
      json_ += take(1);
      after_value_ = closes;
    } else {
      const std::string text = first == '"' || first == '\'' ? quoted() : word(is_key);
      json_ += text;
      if (is_key) nesting_.back().key = text.substr(1, text.size() - 2);
      after_value_ = !is_key;
    }
    new_line_ = false;
  }

  std::string quoted() {
    const char quote = take(1).front();
    std::string text = "\"";
    while (!rest_.empty() && rest_.front() != quote) {
      const std::string_view letter = take(rest_.front() == '\\' ? 2 : 1);
      text += letter == "\\'" ? "'" : (letter == "\"" ? "\\\"" : letter);
    }
    return take(1).empty() ? text : text + '"';
  }

  static bool starts_comment(std::string_view text) {
    return text.starts_with('#') || text.starts_with("//") || text.starts_with("/*");
  }
  static std::string_view trimmed(std::string_view text) { return text.substr(0, text.find_last_not_of(" \t") + 1); }
  static bool is_literal(std::string_view text) { return text.size() < 400 && is_json(text); }

  size_t key_length() const {
    size_t length = 1;
    while (length < rest_.size() && std::string_view(":, \t\r\n{}[]").find(rest_[length]) == std::string_view::npos &&
           !starts_comment(rest_.substr(length)))
      ++length;
    return length;
  }

  // Whether the text after a comma is no more of a string: nothing, a comment, a bracket that closes, or the next key.
  static bool follows_value(std::string_view text) {
    text.remove_prefix(std::min(text.find_first_not_of(" \t"), text.size()));
    const size_t word_end = text.find_first_of(":,/ \t\r\n");
    return text.empty() || starts_comment(text) ||
           std::string_view("\"'}]\r\n").find(text.front()) != std::string_view::npos ||
           (word_end != std::string_view::npos && text[word_end] == ':');
  }

  // As in Hjson, a string without quotes runs to the end of its line, so // and /* may stand in a path. It stops short
  // only of what nobody means as a part of it: a comment after a space, a comma between values, and a bracket that it
  // did not open.
  size_t value_length() const {
    constexpr size_t longest = 1 << 16;
    const std::string_view line = rest_.substr(0, longest);
    int open_brackets = 0;
    for (size_t at = 1; at < line.size(); ++at) {
      const char letter = line[at];
      if (letter == '\r' || letter == '\n') return at;
      const bool comment = starts_comment(line.substr(at));
      const bool closes = letter == '}' || letter == ']';
      if ((comment || closes || letter == ',') && is_literal(line.substr(0, at))) return at;
      if (comment && (line[at - 1] == ' ' || line[at - 1] == '\t')) return at;
      if (letter == ',' && open_brackets == 0 && (opened_in_line_ || follows_value(line.substr(at + 1)))) return at;
      if (closes && open_brackets-- == 0) return at;
      open_brackets += letter == '{' || letter == '[' ? 1 : 0;
    }
    return line.size();
  }

  std::string word(bool is_key) {
    std::string text(trimmed(take(is_key ? key_length() : value_length())));
    if (!is_key && text.starts_with("${") && placeholders_.size() < 4096) {
      placeholders_ +=
          fmt::format("\n{}: {} is {}, a placeholder that was never filled in.", source_, path(), shown(text));
    }
    // A word that would swallow another key is no string.
    if (!is_key && (is_literal(text) || nesting_.empty() || text.find("\":") != std::string::npos)) return text;
    return json_text(text);
  }

  std::string path() const {
    std::string text;
    for (const Level& level : nesting_) {
      if (level.object) text += (text.empty() ? "" : ".") + level.key;
    }
    return text;
  }

  std::string_view rest_;
  const std::string& source_;
  std::string json_;
  std::string placeholders_;
  std::vector<Level> nesting_;
  bool after_value_ = false;
  bool after_colon_ = false;
  bool comma_ = false;  // read, and not yet written
  bool new_line_ = false;
  bool opened_in_line_ = false;  // a list or an object
};

}  // namespace

Json parse_hjson(std::string_view text, const std::string& source) {
  const bool binary = text.find('\0') != std::string_view::npos;
  return parse_json(binary ? std::string(text) : Rewriter(text, source).run(), source);
}

}  // namespace shardwise
