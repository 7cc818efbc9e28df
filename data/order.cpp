#include "data/order.h"

#include <algorithm>
#include <bit>
#include <utility>

#include "runtime/numerics/random.h"

namespace shardwise {

// A Feistel network permutes the numbers below a power of four. Applying it until the result is in range
// permutes the smaller set.
int64_t SampleOrder::sample_at(int64_t place) const {
  const auto count = static_cast<uint64_t>(set_.count());
  uint64_t index = place % count;
  if (!seed_) return static_cast<int64_t>(index);

  constexpr int rounds = 8;
  const uint64_t epoch_key = child_key(root_key(*seed_, Draw::order), place / count);
  const int half_bits = std::max(2, static_cast<int>(std::bit_width(count - 1) + 1) / 2);
  const uint64_t mask = (uint64_t{1} << half_bits) - 1;
  do {
    uint64_t left = index >> half_bits;
    uint64_t right = index & mask;
    for (int round = 0; round < rounds; ++round) {
      left = std::exchange(right, (left + child_key(child_key(epoch_key, round), right)) & mask);
    }
    index = left << half_bits | right;
  } while (index >= count);
  return static_cast<int64_t>(index);
}

}  // namespace shardwise
