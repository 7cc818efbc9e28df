// SentencePiece's "Precompiled" normalizer: a table of replacements, stored as a double-array trie in base64.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace shardwise {

class Charsmap {
 public:
  explicit Charsmap(std::string_view base64);

  std::string normalize(std::string_view text) const;

 private:
  // The replacement for the shortest entry that `text` starts with.
  std::optional<std::string_view> look_up(std::string_view text) const;

  std::vector<uint32_t> units_;
  std::string replacements_;  // each ends with a zero byte
};

}  // namespace shardwise
