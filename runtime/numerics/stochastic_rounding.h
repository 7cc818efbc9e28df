// Stochastic rounding to bf16, which every back end must reproduce. A value goes to one of its two neighbours, with
// odds that make the result's mean the value itself. So updates far below bf16's spacing still add up.
#pragma once

#include <bit>
#include <cstdint>

#include "runtime/numerics/random.h"

namespace shardwise {

// The random numbers for a run of one tensor's elements. They follow from an element's place in its tensor, so they are
// the same however the tensor is sharded or sliced.
struct RoundingNoise {
  uint64_t key = 0;
  int64_t first = 0;  // the element at which the run starts

  constexpr uint32_t bits(int64_t index) const { return random_bits(key, static_cast<uint32_t>(first + index)); }
};

// AdamW rounds three values of an element, and each takes 16 bits of its own.
constexpr uint32_t exp_avg_noise(uint32_t bits) { return bits >> 16; }
constexpr uint32_t exp_avg_sq_noise(uint32_t bits) { return scramble(bits); }

// A level of 8-bit state takes 20 bits.
constexpr uint32_t first_level_noise(uint32_t bits) { return bits >> 16 << 4; }

constexpr uint32_t largest_bf16_bits = 0x7f7f0000;

// Takes the low 16 bits of `noise`. A finite value stays finite, and infinities and NaN stay what they are.
constexpr float rounded_stochastically(float value, uint32_t noise) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if ((bits & 0x7fffffff) > 0x7f800000) return value;
  return std::bit_cast<float>((bits + ((bits & 0x7fffffff) < largest_bf16_bits ? noise & 0xffff : 0)) & 0xffff0000);
}

}  // namespace shardwise
