// Byte-pair encoding of one piece of text.
#pragma once

#include <array>
#include <cstdint>
#include <string>
#include <string_view>
#include <unordered_map>
#include <vector>

#include "runtime/io/json.h"

namespace shardwise {

using Ids = std::vector<int32_t>;

constexpr int64_t largest_vocabulary = 1 << 24;

// A map from strings that is searched by views.
struct ViewHash : std::hash<std::string_view> {
  using is_transparent = void;
};
template <class Value>
using StringMap = std::unordered_map<std::string, Value, ViewHash, std::equal_to<>>;

// tokenizer.json spells each byte as a printable character: its own code point, or else the next from 256 on.
std::vector<std::string> byte_symbols();

class Bpe {
 public:
  // Each byte is its own id.
  Bpe();
  // From the "model" of a tokenizer.json. Throws InputError without naming the file.
  explicit Bpe(const Json& model);

  void encode(std::string_view piece, Ids& ids) const;

  // Each id's bytes.
  const std::vector<std::string>& tokens() const { return tokens_; }
  bool has_merges() const { return !merges_.empty(); }

 private:
  struct Merge {
    int32_t rank;
    int32_t id;
  };
  static uint64_t key_of(int32_t left, int32_t right) { return static_cast<uint64_t>(left) << 32 | right; }
  void read_merges(const Json& merges, const StringMap<int32_t>& ids);

  std::vector<std::string> tokens_;
  std::array<int32_t, 256> byte_ids_{};  // -1 for a byte that is dropped
  std::unordered_map<uint64_t, Merge> merges_;
  StringMap<int32_t> whole_pieces_;  // with ignore_merges
};

}  // namespace shardwise
