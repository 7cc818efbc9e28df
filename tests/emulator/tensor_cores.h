// How tensor cores add: a few exact products at a time, to a sum that they then cut off to fp32 instead of rounding it.
#pragma once

#include <bit>
#include <cstdint>

#include "emulator/machine.h"

namespace shardwise::emulator {

inline int products_in_a_sum() {
  if (capability() < 80) return 4;
  return capability() < 90 ? 8 : 16;
}

inline double cut_to_fp32(double sum) { return std::bit_cast<double>(std::bit_cast<uint64_t>(sum) >> 29 << 29); }

}  // namespace shardwise::emulator
