// Factors of 16 bits, which a CPU multiplies two to a lane and so twice as fast as fp32: int16 for `tf32`, and bf16.
// The instructions stand in assembly, since Highway 1.0 has no target for them. Arithmetic says which a CPU may run.
#if defined(SHARDWISE_KERNELS_PAIR_FORMATS_TOGGLE) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDWISE_KERNELS_PAIR_FORMATS_TOGGLE
#undef SHARDWISE_KERNELS_PAIR_FORMATS_TOGGLE
#else
#define SHARDWISE_KERNELS_PAIR_FORMATS_TOGGLE
#endif

#include "runtime/cpu/kernels/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardwise::HWY_NAMESPACE {

// int16 values share a scale for each stretch of the depth. A stretch is split into two halves, and its scale brings
// the larger of their Euclidean norms to `packed_norm`, so every value fits. After rounding, the whole stretch's norm
// is at most sqrt(2) x 32700 + sqrt(128) / 2 = 46251. By the Cauchy-Schwarz inequality no partial sum of the products
// of two stretches then exceeds 46251^2, which an int32 holds.
constexpr int64_t usual_stretch = 128;
constexpr float packed_norm = 32700;

// A sum as deep as a vocabulary has many tiny terms beside a few large ones. With the usual stretch, those that round
// to zero would be most of the error in a language model's gradient.
constexpr int64_t short_stretch = 64;
constexpr int64_t stretch_for(int64_t depth) { return depth > 16384 ? short_stretch : usual_stretch; }

constexpr hn::Repartition<uint16_t, Floats> pair_halves;

// GCC keeps an operand of assembly in memory if it is a member of a struct.
using Raw = decltype(Vector::raw);

struct Int16Format {
  static constexpr bool is_scaled = true;

  // The nearest integer is left in the lower 16 bits.
  static HWY_INLINE Vector scaled(Vector values, Vector factors) {
    return hn::MulAdd(values, factors, splat(0x1.8p23F));
  }
  // These two take the results of scaled(). The first pairs each lane of `even` with that of `odd`, and the second
  // pairs the neighbours in a run of two vectors.
  static HWY_INLINE Vector zipped(Vector even, Vector odd) {
    const Bits lower = hn::And(hn::BitCast(words, even), hn::Set(words, 0xffff));
    return hn::BitCast(floats, hn::Or(lower, hn::ShiftLeft<16>(hn::BitCast(words, odd))));
  }
  static HWY_INLINE Vector neighbours(Vector first, Vector second) {
    return hn::BitCast(floats,
                       hn::ConcatEven(pair_halves, hn::BitCast(pair_halves, second), hn::BitCast(pair_halves, first)));
  }
};

// Each of these adds the products of a lane's two pairs to its sum. A sum of int16 products is an int32 in disguise.
struct MultiplyAddInt16 {
  using Format = Int16Format;
  // With AVX2 the products take the register that would hold the last vector of the right factor.
  static constexpr bool is_short_of_registers = lanes == 8;

  static HWY_INLINE Raw add(Raw sums, Raw a, Raw b) {
    Raw products;
    asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0" : "+v"(sums), "=&v"(products) : "v"(a), "v"(b));
    return sums;
  }
  static HWY_INLINE Raw add(Raw sums, Raw a, const float* b) {
    Raw products;
    asm("vpmaddwd %3, %2, %1\n\tvpaddd %1, %0, %0"
        : "+v"(sums), "=&v"(products)
        : "v"(a), "m"(*reinterpret_cast<const std::array<float, lanes>*>(b)));
    return sums;
  }
};

// The same bits, in one instruction.
struct VnniInt16 {
  using Format = Int16Format;
  static constexpr bool is_short_of_registers = false;

  static HWY_INLINE Raw add(Raw sums, Raw a, Raw b) {
#if HWY_TARGET == HWY_AVX2
    asm("%{vex%} vpdpwssd %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
#else
    asm("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
#endif
    return sums;
  }
};

#if HWY_TARGET != HWY_AVX2
struct Bf16Format {
  static constexpr bool is_scaled = false;

  static HWY_INLINE Vector scaled(Vector values, Vector /*factors*/) { return values; }
  static HWY_INLINE Vector zipped(Vector even, Vector odd) {
    const auto lane = hn::Iota(words, 0);
    const Bits order = hn::Or(lane, hn::ShiftLeft<16>(lane + hn::Set(words, lanes)));
    return hn::BitCast(floats,
                       Bits{_mm512_permutexvar_epi16(order.raw, hn::BitCast(words, neighbours(even, odd)).raw)});
  }
  static HWY_INLINE Vector neighbours(Vector first, Vector second) {
    Raw pairs;
    asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(pairs) : "v"(first.raw), "v"(second.raw));
    return {pairs};
  }
};

struct DotBf16 {
  using Format = Bf16Format;
  static constexpr bool is_short_of_registers = false;

  static HWY_INLINE Raw add(Raw sums, Raw a, Raw b) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
    return sums;
  }
};
#endif

// body(Dot{}), for an arithmetic of pairs.
template <class Body>
HWY_INLINE void with_dot(Arithmetic arithmetic, const Body& body) {
#if HWY_TARGET != HWY_AVX2
  if (arithmetic == Arithmetic::bf16) return body(DotBf16{});
#endif
  arithmetic == Arithmetic::int16_vnni ? body(VnniInt16{}) : body(MultiplyAddInt16{});
}

}  // namespace shardwise::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
