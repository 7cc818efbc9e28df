// Dequantises NF4, a vector at a time. The levels are looked up within registers.
#if defined(SHARDWISE_KERNELS_NF4_TOGGLE) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDWISE_KERNELS_NF4_TOGGLE
#undef SHARDWISE_KERNELS_NF4_TOGGLE
#else
#define SHARDWISE_KERNELS_NF4_TOGGLE
#endif

#include "runtime/cpu/kernels/vector-inl.h"
#include "runtime/numerics/nf4.h"

HWY_BEFORE_NAMESPACE();
namespace shardwise::HWY_NAMESPACE {

// The levels of the elements whose codes start at `codes`. Each word of those serves eight lanes.
HWY_INLINE Vector levels_of(const uint8_t* codes) {
  constexpr std::array<uint32_t, 16> shifts{4, 0, 12, 8, 20, 16, 28, 24, 4, 0, 12, 8, 20, 16, 28, 24};
  std::array<uint32_t, divide_up(lanes, 8)> packed;
  std::memcpy(packed.data(), codes, sizeof(packed));
  const auto word = hn::IfThenElse(hn::FirstN(words, 8), hn::Set(words, packed.front()), hn::Set(words, packed.back()));
  const auto code = hn::BitCast(integers, word >> hn::LoadU(words, shifts.data()));
  const auto lane = hn::IndicesFromVec(floats, hn::And(code, hn::Set(integers, lanes - 1)));
  const Vector low = hn::TableLookupLanes(load(nf4_levels.data()), lane);
  if constexpr (lanes == nf4_levels.size()) return low;
  const Vector high = hn::TableLookupLanes(load(&nf4_levels[nf4_levels.size() - lanes]), lane);
  return hn::IfThenElse(hn::RebindMask(floats, hn::TestBit(code, hn::Set(integers, 8))), high, low);
}

// The vector that starts at an element.
HWY_INLINE Vector dequantized(const Nf4Block* blocks, uint64_t element) {
  const Nf4Block& block = blocks[element / Nf4Block::elements];
  return levels_of(&block.codes[element % Nf4Block::elements / 2]) * splat(block.scale);
}

inline void dequantize(Workers& workers, const Tensor& out, const Tensor& blocks) {
  expect(blocks.bytes() == nf4_bytes(out.elements()), "NF4 blocks do not match their values");
  with_type(out.type, [&]<class Element>(Element) {
    workers.for_runs(out.reshaped(1, out.elements()), [&](int64_t /*row*/, int64_t first, int64_t count) {
      const Nf4Block* from = blocks.row<Nf4Block>() + first / Nf4Block::elements;
      Element* to = out.row<Element>() + first;
      for_vectors(count, [=](int64_t i, int64_t n) { store(dequantized(from, i), to + i, n); });
    });
  });
}

}  // namespace shardwise::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
