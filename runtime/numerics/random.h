// Counter-based random numbers: a value depends on its key and index alone, never on what was drawn before.
// So any rank, thread or recomputation that asks for the same value gets it.
#pragma once

#include <cstdint>

namespace shardwise {

// What a run draws numbers for. Each purpose derives its own key from the seed.
enum class Draw : uint8_t { weights, dropout, order, held_out, adapters, rounding, tokens };

// A key that is independent of `key` and of its other children (SplitMix64's step and finaliser).
constexpr uint64_t child_key(uint64_t key, uint64_t index) {
  uint64_t x = key + (index + 1) * 0x9e3779b97f4a7c15;
  x = (x ^ (x >> 30)) * 0xbf58476d1ce4e5b9;
  x = (x ^ (x >> 27)) * 0x94d049bb133111eb;
  return x ^ (x >> 31);
}

constexpr uint64_t root_key(uint64_t seed, Draw purpose) {
  return child_key(child_key(0, seed), static_cast<uint64_t>(purpose));
}

// MurmurHash3's finaliser: 32-bit arithmetic, which every vector unit has.
constexpr uint32_t scramble_first = 0x85ebca6b;
constexpr uint32_t scramble_second = 0xc2b2ae35;
constexpr uint32_t scramble(uint32_t x) {
  x = (x ^ (x >> 16)) * scramble_first;
  x = (x ^ (x >> 13)) * scramble_second;
  return x ^ (x >> 16);
}

constexpr uint32_t random_bits(uint64_t key, uint32_t index) {
  return scramble(scramble(index + static_cast<uint32_t>(key)) ^ static_cast<uint32_t>(key >> 32));
}

constexpr int32_t dropout_threshold(float probability) { return static_cast<int32_t>(probability * (1 << 24)); }

// The dropout mask that every back end must reproduce. Element `index` of a token has the key child_key(the token's
// key, site). In attention the key is that key's child for the head, and the index is the position attended to.
constexpr bool dropout_keeps(uint64_t key, uint32_t index, float probability) {
  return static_cast<int32_t>(random_bits(key, index) >> 8) >= dropout_threshold(probability);
}

}  // namespace shardwise
