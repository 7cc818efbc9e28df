// Rows that get a score as a whole: the pairs of DPO and of reward models, and rows with a label. They become the ids
// that TRL's trainers and transformers' tokenizers give.
#pragma once

#include <optional>

#include "data/rows/encoder.h"

namespace shardwise {

// How such a sample lies in the cache. The first id says what its value is, and the first two labels hold that value's
// 64 bits. Its tokens follow, each with a label of flags.
struct ScoredSample {
  enum class Value : uint8_t { none, number, name };  // a double, or the hash of a class's name

  static constexpr int32_t header = 2;
  static constexpr int32_t is_second = 1;  // The token is in the rejected row.
  static constexpr int32_t is_target = 2;
  static constexpr int32_t type = 4;  // times the token's type
};

constexpr size_t most_classes = 1 << 16;

// Returns none for a pair that is left out for its length.
std::optional<LabelledIds> read_scored_row(const RowEncoder& encoder, Fields& row, EncoderState& state);

}  // namespace shardwise
