// What a tokenizer searches a text for: a regular expression, or a plain string.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/io/json.h"

namespace shardwise {

constexpr size_t longest_normalized_text = 512 << 20;

class Pattern {
 public:
  // In the dialect of tokenizer.json. Throws InputError, without naming a file, if it does not compile.
  explicit Pattern(const std::string& expression);
  static Pattern literal(std::string_view text);
  // From {"Regex": ...} or {"String": ...}.
  static Pattern read(const Json& pattern);

  struct Part {
    std::string_view text;
    bool is_match;
  };
  // Appends the matches, which may be empty, and what lies between them. The text must be valid UTF-8.
  void partition(std::string_view text, std::vector<Part>& parts) const;
  std::string replaced(std::string_view text, std::string_view replacement) const;
  bool occurs_in(std::string_view text) const { return find(text, 0).first <= text.size(); }

 private:
  // The start and the end of the first match from `offset` on. Without one, both lie beyond the text.
  std::pair<size_t, size_t> find(std::string_view text, size_t offset) const;

  std::shared_ptr<void> code_;
};

}  // namespace shardwise
