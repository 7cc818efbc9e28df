// Vectors of floats, loaded from and stored to any of the model's types, whole or in part.
// Like every -inl.h file, this is compiled once per instruction set; the guard below lets it in again for each.
#if defined(SHARDWISE_KERNELS_VECTOR_TOGGLE) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDWISE_KERNELS_VECTOR_TOGGLE
#undef SHARDWISE_KERNELS_VECTOR_TOGGLE
#else
#define SHARDWISE_KERNELS_VECTOR_TOGGLE
#endif

#include <hwy/highway.h>

#include <algorithm>
#include <array>
#include <cmath>
#include <cstring>
#include <limits>

#include "runtime/cpu/arithmetic.h"
#include "runtime/cpu/workers.h"
#include "runtime/kernels.h"
#include "runtime/numerics/random.h"

HWY_BEFORE_NAMESPACE();
namespace shardwise::HWY_NAMESPACE {

namespace hn = hwy::HWY_NAMESPACE;

using Floats = hn::ScalableTag<float>;
using Vector = hn::Vec<Floats>;
using Bf16 = hwy::bfloat16_t;
using Fp16 = hwy::float16_t;

constexpr Floats floats;
constexpr hn::RebindToUnsigned<Floats> words;
constexpr hn::RebindToSigned<Floats> integers;
constexpr hn::Rebind<uint16_t, Floats> half_words;
constexpr hn::Rebind<Fp16, Floats> halves;
constexpr int64_t lanes = hn::MaxLanes(floats);
constexpr float infinity = std::numeric_limits<float>::infinity();

HWY_INLINE Vector splat(float value) { return hn::Set(floats, value); }
HWY_INLINE float lane_sum(Vector values) { return hn::GetLane(hn::SumOfLanes(floats, values)); }
HWY_INLINE float lane_max(Vector values) { return hn::GetLane(hn::MaxOfLanes(floats, values)); }

HWY_INLINE Vector load(const float* from) { return hn::LoadU(floats, from); }
HWY_INLINE Vector load(const Fp16* from) { return hn::PromoteTo(floats, hn::LoadU(halves, from)); }
HWY_INLINE Vector load(const Bf16* from) {
  const auto bits = hn::LoadU(half_words, reinterpret_cast<const uint16_t*>(from));
  return hn::BitCast(floats, hn::ShiftLeft<16>(hn::PromoteTo(words, bits)));
}

HWY_INLINE void store(Vector values, float* to) { hn::StoreU(values, floats, to); }
HWY_INLINE void store(Vector values, Fp16* to) { hn::StoreU(hn::DemoteTo(halves, values), halves, to); }
// Highway 1.0 truncates to bf16, which would bias every value towards zero. This rounds to nearest even.
HWY_INLINE void store(Vector values, Bf16* to) {
  const auto bits = hn::BitCast(words, values);
  const auto odd = hn::And(hn::ShiftRight<16>(bits), hn::Set(words, 1));
  const auto rounded = hn::ShiftRight<16>(bits + hn::Set(words, 0x7fff) + odd);
  const auto kept = hn::IfThenElse(hn::RebindMask(words, hn::Eq(values, values)), rounded, hn::Set(words, 0x7fc0));
  hn::StoreU(hn::DemoteTo(half_words, hn::BitCast(integers, kept)), half_words, reinterpret_cast<uint16_t*>(to));
}

// The first `count` lanes, with zeros in the rest. A tail thus goes through the same arithmetic as the body.
template <class Element>
HWY_INLINE Vector load(const Element* from, int64_t count) {
  if (count == lanes) return load(from);
  std::array<Element, lanes> part{};
  std::memcpy(part.data(), from, count * sizeof(Element));
  return load(part.data());
}

template <class Element>
HWY_INLINE void store(Vector values, Element* to, int64_t count) {
  if (count == lanes) return store(values, to);
  std::array<Element, lanes> part{};
  store(values, part.data());
  std::memcpy(to, part.data(), count * sizeof(Element));
}

HWY_INLINE Vector first_lanes(Vector values, int64_t count, float others) {
  return count == lanes ? values : hn::IfThenElse(hn::FirstN(floats, count), values, splat(others));
}

// body(first, count), with count == lanes but for the tail.
template <class Body>
HWY_FLATTEN HWY_INLINE void for_vectors(int64_t length, const Body& body) {
  int64_t first = 0;
  for (; first + lanes <= length; first += lanes) body(first, lanes);
  if (first < length) body(first, length - first);
}

template <class Body>
void with_type(DType type, const Body& body) {
  with_float_type<Bf16, Fp16>(type, body);
}

using Bits = hn::Vec<hn::RebindToUnsigned<Floats>>;

// These are scramble() and random_bits(): with a key for each lane, or with one for the indices from `first` on.
HWY_INLINE Bits scrambled(Bits x) {
  x = hn::Xor(x, hn::ShiftRight<16>(x)) * hn::Set(words, scramble_first);
  x = hn::Xor(x, hn::ShiftRight<13>(x)) * hn::Set(words, scramble_second);
  return hn::Xor(x, hn::ShiftRight<16>(x));
}
HWY_INLINE Bits random_words(Bits low_key_plus_index, Bits high_key) {
  return scrambled(hn::Xor(scrambled(low_key_plus_index), high_key));
}
HWY_INLINE Bits random_words(uint64_t key, int64_t first) {
  return random_words(hn::Set(words, static_cast<uint32_t>(key + first)) + hn::Iota(words, 0),
                      hn::Set(words, static_cast<uint32_t>(key >> 32)));
}

// Within 2 ulp; 0 below -87, and capped above 88. Highway's own Exp turns NaN into 0, which would hide an overflow.
HWY_INLINE Vector exponential(Vector x) {
  const auto vanishes = hn::Lt(x, splat(-87));
  x = hn::IfThenElse(hn::Gt(x, splat(88)), splat(88), x);
  // x = n ln 2 + r. Adding 1.5 * 2^23 rounds to an integer, and leaves it in the low bits.
  const Vector shifted = hn::MulAdd(x, splat(1.44269504F), splat(0x1.8p23F + 127));
  const Vector n = shifted - splat(0x1.8p23F + 127);
  const Vector r = hn::NegMulAdd(n, splat(-2.12194440e-4F), hn::NegMulAdd(n, splat(0.693359375F), x));
  Vector series = hn::MulAdd(splat(1.38368e-3F), r, splat(8.37482e-3F));
  series = hn::MulAdd(series, r, splat(4.166823e-2F));
  series = hn::MulAdd(series, r, splat(0.16666420F));
  series = hn::MulAdd(series, r, splat(0.49999991F));
  series = hn::MulAdd(series, r, splat(1));
  series = hn::MulAdd(series, r, splat(1));
  const Vector power_of_two = hn::BitCast(floats, hn::ShiftLeft<23>(hn::BitCast(words, shifted)));
  return hn::IfThenZeroElse(vanishes, series * power_of_two);
}

HWY_INLINE float largest(const float* values, int64_t length) {
  Vector best = splat(-infinity);
  int64_t first = 0;
  // Four vectors to a link of the chain, which would otherwise set the pace.
  for (const float* at = values; first + 4 * lanes <= length; first += 4 * lanes, at += 4 * lanes) {
    best = hn::Max(best,
                   hn::Max(hn::Max(load(at), load(at + lanes)), hn::Max(load(at + 2 * lanes), load(at + 3 * lanes))));
  }
  for_vectors(length - first, [&](int64_t i, int64_t n) {
    best = hn::Max(best, first_lanes(load(values + first + i, n), n, -infinity));
  });
  return lane_max(best);
}

}  // namespace shardwise::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
