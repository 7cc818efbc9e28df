// A tokenizer's regular expression, which cuts a text into pieces.
#pragma once

#include <memory>
#include <string>
#include <string_view>
#include <vector>

namespace shardwise {

class Pattern {
 public:
  // In the dialect of tokenizer.json. Throws InputError, without naming a file, if it does not compile.
  explicit Pattern(const std::string& expression);

  // Appends the matches, and what lies between them. The text must be valid UTF-8.
  void split(std::string_view text, std::vector<std::string_view>& pieces) const;
  std::vector<std::string_view> matches(std::string_view text) const;

 private:
  // The first match from `offset` on, or if there is none an empty view at the end.
  std::string_view find(std::string_view text, size_t offset) const;

  std::shared_ptr<void> code_;
};

}  // namespace shardwise
