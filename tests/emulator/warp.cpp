#include "emulator/warp.h"

#include <immintrin.h>

#include <bit>
#include <cstring>

#include "emulator/accesses.h"
#include "emulator/faults.h"
#include "emulator/grid.h"
#include "emulator/machine.h"

namespace shardwise::emulator {
namespace {

constexpr int lane_count = 32;

template <class Operands>
Operands& of(const Lanes& lanes, int lane) {
  if (lanes[lane] == nullptr) throw Fault("a warp's instruction needs a lane that has left the kernel");
  return *static_cast<Operands*>(lanes[lane]);
}

template <class Operands>
Operands fail_together(unsigned mask, Operands operands) {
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
  static void unpack(float* pair, uint32_t bits) {
    for (const uint32_t half : {bits & 0xffff, bits >> 16}) {
      *pair++ = fp16 ? _cvtsh_ss(static_cast<uint16_t>(half)) : std::bit_cast<float>(half << 16);
    }
  }
  static void carry_out(const Lanes& lanes) {
    float left[16][16];
    float right[8][16];  // transposed
    for (int lane = 0; lane < lane_count; ++lane) {
      const auto& own = of<Multiply>(lanes, lane);
      for (int i = 0; i < 4; ++i) unpack(&left[lane / 4 + 8 * (i % 2)][2 * (lane % 4) + 8 * (i / 2)], own.a[i]);
      for (int i = 0; i < 2; ++i) unpack(&right[lane / 4][2 * (lane % 4) + 8 * i], own.b[i]);
    }
    for (int lane = 0; lane < lane_count; ++lane) {
      for (int i = 0; i < 4; ++i) {
        float sum = 0;
        for (int k = 0; k < 16; ++k) sum += left[lane / 4 + 8 * (i / 2)][k] * right[2 * (lane % 4) + i % 2][k];
        of<Multiply>(lanes, lane).c[i] += sum;
      }
    }
  }

  std::array<float, 4> c;
  std::array<uint32_t, 4> a;
  std::array<uint32_t, 2> b;
};

}  // namespace

uint64_t shuffle_xor(unsigned mask, uint64_t bits, int distance) {
  return fail_together(mask, Shuffle{bits, distance}).result;
}

unsigned ballot(unsigned mask, bool vote) { return fail_together(mask, Ballot{vote}).result; }

void load_matrices(uint32_t (&to)[4], const void* row, bool transposed) {
  if (reinterpret_cast<uintptr_t>(row) % 16 != 0) kernel_fault("a misaligned address in ldmatrix");
  if (kind_of(row) == Kind::device) kernel_fault("ldmatrix is given device memory");
  note_access(row, 16, Use::read);
  std::array<uint16_t, 8> elements{};
  std::memcpy(elements.data(), row, 16);
  std::ranges::copy(transposed ? fail_together(UINT32_MAX, LoadMatrices<true>{elements}).result
                               : fail_together(UINT32_MAX, LoadMatrices<false>{elements}).result,
                    to);
}

void multiply_fragments(float (&c)[4], const uint32_t (&a)[4], uint32_t b0, uint32_t b1, bool fp16) {
  if (capability() < 80 && !fp16) kernel_fault("an mma in bf16 needs sm_80");
  std::ranges::copy(fp16 ? fail_together(UINT32_MAX, Multiply<true>{std::to_array(c), std::to_array(a), {b0, b1}}).c
                         : fail_together(UINT32_MAX, Multiply<false>{std::to_array(c), std::to_array(a), {b0, b1}}).c,
                    c);
}

}  // namespace shardwise::emulator
