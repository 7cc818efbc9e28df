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
    if (first == '{' || first == '[') nesting_.push_back({first == '{'});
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

  std::string word(bool is_key) {
    const bool placeholder = !is_key && rest_.starts_with("${");
    size_t length = placeholder ? std::min(rest_.find_first_of("}\n"), rest_.size()) + 1 : 1;
    const auto ends_at = [&](std::string_view tail) {
      return std::string_view(is_key ? ":, \t\r\n{}[]" : ",\r\n}]#").find(tail.front()) != std::string_view::npos ||
             tail.starts_with("//") || tail.starts_with("/*");
    };
    while (length < rest_.size() && !ends_at(rest_.substr(length))) ++length;
    std::string text(take(length));
    text.erase(text.find_last_not_of(" \t") + 1);
    if (placeholder && placeholders_.size() < 4096) {
      placeholders_ +=
          fmt::format("\n{}: {} is {}, a placeholder that was never filled in.", source_, path(), shown(text));
    }
    // A word that would swallow another key is no string, and neither is a mistyped number.
    const bool literal = text == "true" || text == "false" || text == "null" || text.find_first_of("-0123456789") == 0;
    if (!is_key && (literal || nesting_.empty() || text.find_first_of("\":") != std::string::npos)) return text;
    return json_text(Json(text));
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
};

}  // namespace

Json parse_hjson(std::string_view text, const std::string& source) {
  const bool binary = text.find('\0') != std::string_view::npos;
  return parse_json(binary ? std::string(text) : Rewriter(text, source).run(), source);
}

}  // namespace shardwise
