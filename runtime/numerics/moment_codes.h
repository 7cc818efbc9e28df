// Adam's moments in 8 bits. A moment is rounded to a float with three bits of mantissa, whose remaining bits are its
// level. Each block of 64 keeps its largest magnitude in bf16, which holds it exactly, and a code says how many levels
// below that a moment lies. So a moment that does not change keeps its value, however the others in its block move.
//
//   first moment    a sign, and 127 levels: a range of 2^16. What lies below becomes 0.
//   second moment   255 levels: a range of 2^32. What lies below takes the lowest, so no step divides by too little.
//
// The code 0 stands for the value 0.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>

namespace shardwise {

constexpr int64_t moment_block = 64;
constexpr int level_shift = 20;
constexpr uint32_t level_noise_mask = (1U << level_shift) - 1;
constexpr uint32_t nearest_level_noise = 1U << (level_shift - 1);
constexpr int32_t infinite_level = 0x7f8;

template <bool is_signed>
struct MomentCodes {
  static constexpr int32_t top_code = is_signed ? 127 : 255;

  // The low 20 bits of `noise` round it stochastically.
  static constexpr int32_t level_of(float value, uint32_t noise) {
    const uint32_t magnitude = std::bit_cast<uint32_t>(value) & 0x7fffffff;
    return std::min(static_cast<int32_t>((magnitude + (noise & level_noise_mask)) >> level_shift),
                    int32_t{infinite_level});
  }
  static constexpr float magnitude_at(int32_t level) { return std::bit_cast<float>(level << level_shift); }
  static constexpr int32_t level_of_scale(float scale) { return std::bit_cast<int32_t>(scale) >> level_shift; }

  // `top` is the highest level in the block.
  static constexpr uint8_t encode(float value, int32_t level, int32_t top) {
    const int32_t code = std::max(level - top + top_code, is_signed || level == 0 ? 0 : 1);
    return static_cast<uint8_t>((level == 0 ? 0 : code) | (is_signed && value < 0 ? 128 : 0));
  }
  static constexpr float decode(uint8_t stored, int32_t top) {
    const int32_t code = stored & top_code;
    const float magnitude = code == 0 ? 0 : magnitude_at(code - top_code + top);
    return is_signed && stored >= 128 ? -magnitude : magnitude;
  }
};

}  // namespace shardwise
