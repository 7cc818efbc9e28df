#include "emulator/warp.h"

#include <immintrin.h>

#include <bit>
#include <cstring>

#include "emulator/accesses.h"
#include "emulator/faults.h"
#include "emulator/grid.h"
#include "emulator/machine.h"
#include "emulator/streams.h"
#include "emulator/tensor_cores.h"

namespace shardwise::emulator {
namespace {

constexpr int lane_count = 32;

template <class Operands>
Operands& of(const Lanes& lanes, int lane) {
  if (lanes[lane] == nullptr) throw Fault("a warp's instruction needs a lane that has left the kernel");
  return *static_cast<Operands*>(lanes[lane]);
}

template <class Operands>
Operands with_warp(unsigned mask, Operands operands) {
  warp_instruction(mask, Operands::carry_out, &operands);
  return operands;
}

struct Shuffle {
  static void carry_out(const Lanes& lanes) {
    for (int lane = 0; lane < lane_count; ++lane) {
      if (lanes[lane] == nullptr) continue;
      auto& own = of<Shuffle>(lanes, lane);
      own.result = of<Shuffle>(lanes, (lane ^ own.distance) % lane_count).bits;
    }
  }

  uint64_t bits;
  int distance;
  uint64_t result = 0;
};

struct Ballot {
  static void carry_out(const Lanes& lanes) {
    unsigned votes = 0;
    for (int lane = 0; lane < lane_count; ++lane) {
      if (lanes[lane] != nullptr && of<Ballot>(lanes, lane).vote) votes |= 1U << lane;
    }
    for (void* lane : lanes) {
      if (lane != nullptr) static_cast<Ballot*>(lane)->result = votes;
    }
  }

  bool vote;
  unsigned result = 0;
};

// In both of these, a lane has row g = lane / 4 and the columns t = 2 (lane % 4) and t + 1.
template <bool transposed>
struct LoadMatrices {
  static void carry_out(const Lanes& lanes) {
    for (int lane = 0; lane < lane_count; ++lane) {
      const int g = lane / 4;
      const int t = 2 * (lane % 4);
      for (int j = 0; j < 4; ++j) {
        const auto element = [&](int row, int column) -> uint32_t {
          return of<LoadMatrices>(lanes, 8 * j + (transposed ? column : row)).row[transposed ? row : column];
        };
        of<LoadMatrices>(lanes, lane).result[j] = element(g, t) | element(g, t + 1) << 16;
      }
    }
  }

  std::array<uint16_t, 8> row;
  std::array<uint32_t, 4> result{};
};

template <bool fp16>
struct Multiply {
  static float widened(uint32_t half) {
    return fp16 ? _cvtsh_ss(static_cast<uint16_t>(half)) : std::bit_cast<float>(half << 16);
  }
  static void unpack(float* pair, int stride, uint32_t bits) {
    pair[0] = widened(bits & 0xffff);
    pair[stride] = widened(bits >> 16);
  }
  static void carry_out(const Lanes& lanes) {
    count_tensor_core_product();
    float left[16][16];
    float right[16][8];
    for (int lane = 0; lane < lane_count; ++lane) {
      const auto& own = of<Multiply>(lanes, lane);
      const int g = lane / 4;
      const int t = 2 * (lane % 4);
      for (int i = 0; i < 4; ++i) unpack(&left[g + 8 * (i % 2)][t + 8 * (i / 2)], 1, own.a[i]);
      for (int i = 0; i < 2; ++i) unpack(&right[t + 8 * i][g], 8, own.b[i]);
    }
    const int together = products_in_a_sum();
    for (int row = 0; row < 16; ++row) {
      const auto c_at = [&](int column) -> float& {
        return of<Multiply>(lanes, 4 * (row % 8) + column / 2).c[2 * (row / 8) + column % 2];
      };
      double sums[8];
      for (int column = 0; column < 8; ++column) sums[column] = c_at(column);
      for (int first = 0; first < 16; first += together) {
        for (int k = first; k < first + together; ++k) {
          for (int column = 0; column < 8; ++column) sums[column] += left[row][k] * right[k][column];
        }
        for (double& sum : sums) sum = cut_to_fp32(sum);
      }
      for (int column = 0; column < 8; ++column) c_at(column) = static_cast<float>(sums[column]);
    }
  }

  std::array<float, 4> c;
  std::array<uint32_t, 4> a;
  std::array<uint32_t, 2> b;
};

}  // namespace

// After a switch of fibers every return is mispredicted, so the most common instruction makes no calls on its way
// there.
[[gnu::flatten]] uint64_t shuffle_xor(unsigned mask, uint64_t bits, int distance) {
  return with_warp(mask, Shuffle{bits, distance}).result;
}

unsigned ballot(unsigned mask, bool vote) { return with_warp(mask, Ballot{vote}).result; }

void load_matrices(uint32_t (&to)[4], const void* row, bool transposed) {
  if (reinterpret_cast<uintptr_t>(row) % 16 != 0) kernel_fault("a misaligned address in ldmatrix");
  if (kind_of(row) == Kind::device) kernel_fault("ldmatrix is given device memory");
  note_access(row, 16, Use::read);
  std::array<uint16_t, 8> elements{};
  std::memcpy(elements.data(), row, 16);
  std::ranges::copy(transposed ? with_warp(UINT32_MAX, LoadMatrices<true>{elements}).result
                               : with_warp(UINT32_MAX, LoadMatrices<false>{elements}).result,
                    to);
}

void multiply_fragments(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, bool fp16) {
  if (capability() < 80 && !fp16) kernel_fault("an mma in bf16 needs sm_80");
  std::ranges::copy(fp16 ? with_warp(UINT32_MAX, Multiply<true>{std::to_array(c), std::to_array(a), {b0, b1}}).c
                         : with_warp(UINT32_MAX, Multiply<false>{std::to_array(c), std::to_array(a), {b0, b1}}).c,
                    c);
}

}  // namespace shardwise::emulator
