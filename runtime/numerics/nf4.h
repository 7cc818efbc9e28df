// NF4, the 4-bit type of QLoRA, with the values that bitsandbytes gives. A tensor is cut into blocks of 64 elements,
// and each element is one of 16 levels times its block's largest magnitude.
#pragma once

#include <array>
#include <cstdint>
#include <span>

#include "runtime/tensor.h"

namespace shardwise {

// Quantiles of the normal distribution.
constexpr std::array<float, 16> nf4_levels{-1.0F,
                                           -0.6961928009986877F,
                                           -0.5250730514526367F,
                                           -0.39491748809814453F,
                                           -0.28444138169288635F,
                                           -0.18477343022823334F,
                                           -0.09105003625154495F,
                                           0.0F,
                                           0.07958029955625534F,
                                           0.16093020141124725F,
                                           0.24611230194568634F,
                                           0.33791524171829224F,
                                           0.44070982933044434F,
                                           0.5626170039176941F,
                                           0.7229568362236023F,
                                           1.0F};

// A block carries its own scale, so any run of blocks can be sharded, copied and gathered as plain bytes.
struct Nf4Block {
  static constexpr int64_t elements = 64;

  float scale = 0;
  std::array<uint8_t, elements / 2> codes{};  // element 2i is the high half of byte i
};

constexpr int64_t nf4_blocks(int64_t elements) { return divide_up(elements, Nf4Block::elements); }
constexpr int64_t nf4_bytes(int64_t elements) { return nf4_blocks(elements) * int64_t{sizeof(Nf4Block)}; }

// Both work on the host. `values` start with a block, and may end within one.
void quantize_nf4(std::span<Nf4Block> blocks, std::span<const float> values);
void dequantize_nf4(std::span<float> values, std::span<const Nf4Block> blocks);

}  // namespace shardwise
