#include "runtime/numerics/nf4.h"

#include <algorithm>
#include <bit>

#include "runtime/error.h"

namespace shardwise {
namespace {

using BlockValues = std::array<float, Nf4Block::elements>;

// Magnitudes are ordered as their bits are. Unlike a maximum of floats, this one vectorises and keeps a NaN.
__attribute__((target("avx2"))) float largest_magnitude(const BlockValues& values) {
  int32_t largest = 0;
  for (const float value : values) largest = std::max(largest, std::bit_cast<int32_t>(value) & INT32_MAX);
  return std::bit_cast<float>(largest);
}

// The nearest level to each value times `factor`. A tie goes to the lower one.
__attribute__((target("avx2"))) auto nearest_codes(const BlockValues& values, float factor) {
  std::array<int32_t, Nf4Block::elements> levels{};
  for (size_t level = 1; level < nf4_levels.size(); ++level) {
    const float midpoint = (nf4_levels[level - 1] + nf4_levels[level]) / 2;
    for (size_t i = 0; i < levels.size(); ++i) levels[i] += values[i] * factor > midpoint ? 1 : 0;
  }
  decltype(Nf4Block::codes) codes;
  for (size_t i = 0; i < codes.size(); ++i) codes[i] = levels[2 * i] << 4 | levels[2 * i + 1];
  return codes;
}

}  // namespace

void quantize_nf4(std::span<Nf4Block> blocks, std::span<const float> values) {
  expect(std::ssize(blocks) == nf4_blocks(std::ssize(values)), "NF4 blocks do not match their values");
  for (Nf4Block& block : blocks) {
    BlockValues own{};
    const size_t count = std::min(own.size(), values.size());
    std::copy_n(values.begin(), count, own.begin());
    values = values.subspan(count);
    block.scale = largest_magnitude(own);
    const float divisor = std::max(block.scale, 1e-37F);
    // bitsandbytes multiplies a whole block by the reciprocal, and divides a tensor's last, short one.
    const bool whole = count == own.size();
    if (!whole) std::ranges::transform(own, own.begin(), [=](float value) { return value / divisor; });
    block.codes = nearest_codes(own, whole ? 1 / divisor : 1);
  }
}

void dequantize_nf4(std::span<float> values, std::span<const Nf4Block> blocks) {
  expect(std::ssize(blocks) == nf4_blocks(std::ssize(values)), "NF4 blocks do not match their values");
  for (size_t i = 0; i < values.size(); ++i) {
    const Nf4Block& block = blocks[i / Nf4Block::elements];
    const uint8_t pair = block.codes[i % Nf4Block::elements / 2];
    values[i] = nf4_levels[i % 2 == 0 ? pair >> 4 : pair & 15] * block.scale;
  }
}

}  // namespace shardwise
