// AdamW in one pass: unscale and clip the gradient, update both moments and the master weight, round the copy.
#if defined(SHARDWISE_KERNELS_ADAMW_TOGGLE) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDWISE_KERNELS_ADAMW_TOGGLE
#undef SHARDWISE_KERNELS_ADAMW_TOGGLE
#else
#define SHARDWISE_KERNELS_ADAMW_TOGGLE
#endif

#include "runtime/cpu/kernels/copy-inl.h"
#include "runtime/numerics/moment_codes.h"
#include "runtime/numerics/optimizer_maths.h"

HWY_BEFORE_NAMESPACE();
namespace shardwise::HWY_NAMESPACE {

// As rounded_stochastically(), if the values will be stored in bf16.
template <class Stored>
HWY_INLINE Vector rounded_for(Vector values, Bits noise) {
  if constexpr (std::is_same_v<Stored, float>) return values;
  const auto grows = hn::Lt(hn::Abs(values), splat(std::bit_cast<float>(largest_bf16_bits)));
  const Bits added = hn::IfThenElseZero(hn::RebindMask(words, grows), hn::And(noise, hn::Set(words, 0xffff)));
  const Bits bits = hn::And(hn::BitCast(words, values) + added, hn::Set(words, 0xffff0000));
  return hn::IfThenElse(hn::Eq(values, values), hn::BitCast(floats, bits), values);
}

inline void round_stochastically(Workers& workers, const Tensor& to, const Tensor& from, const RoundingNoise& noise) {
  workers.for_runs(to, [&](int64_t /*row*/, int64_t first, int64_t count) {
    Bf16* out = to.row<Bf16>() + first;
    const float* in = from.row<float>() + first;
    for_vectors(count, [=](int64_t i, int64_t n) {
      store(rounded_for<Bf16>(load(in + i, n), random_words(noise.key, noise.first + first + i)), out + i, n);
    });
  });
}

// One step on a vector of weights.
struct AdamVectors {
  AdamVectors(const AdamFactors& factors, float gradient_factor, bool decays)
      : factor(splat(gradient_factor)),
        penalty(splat(decays ? factors.penalty : 0)),
        shrink(splat(decays ? factors.shrink : 0)),
        first_share(splat(factors.first_share)),
        second_share(splat(factors.second_share)),
        step_size(splat(factors.step_size)),
        root_correction(splat(factors.root_correction)),
        epsilon(splat(factors.epsilon)) {}

  HWY_INLINE void update(Vector& master, Vector& mean, Vector& square, Vector raw) const {
    const Vector gradient = hn::MulAdd(penalty, master, raw * factor);
    mean = hn::MulAdd(first_share, gradient - mean, mean);
    square = hn::MulAdd(second_share, hn::MulSub(gradient, gradient, square), square);
    const Vector direction = mean / hn::MulAdd(hn::Sqrt(square), root_correction, epsilon);
    master -= hn::MulAdd(step_size, direction, shrink * master);
  }

  Vector factor, penalty, shrink, first_share, second_share, step_size, root_correction, epsilon;
};

template <class Element, class Master, class Moment>
void adamw_run(const AdamSlice& slice, const AdamFactors& factors, float gradient_factor, int64_t first, int64_t count,
               bool decays) {
  const AdamVectors step(factors, gradient_factor, decays);
  Master* masters = slice.master.row<Master>() + first;
  Moment* means = slice.exp_avg.row<Moment>() + first;
  Moment* squares = slice.exp_avg_sq.row<Moment>() + first;
  const Master* gradients = slice.gradient.row<Master>() + first;
  const RoundingNoise noise = slice.noise;
  Element* weights = slice.weights ? slice.weights.row<Element>() + first : nullptr;

  constexpr int64_t ahead = 128;  // elements; four streams are more than the CPU's prefetcher follows well by itself
  for_vectors(count, [=](int64_t i, int64_t n) {
    __builtin_prefetch(masters + i + ahead);
    __builtin_prefetch(means + i + ahead);
    __builtin_prefetch(squares + i + ahead);
    __builtin_prefetch(gradients + i + ahead);
    Vector master = load(masters + i, n);
    Vector mean = load(means + i, n);
    Vector square = load(squares + i, n);
    step.update(master, mean, square, load(gradients + i, n));
    const Bits bits = random_words(noise.key, noise.first + first + i);
    master = rounded_for<Master>(master, bits);
    store(rounded_for<Moment>(mean, hn::ShiftRight<16>(bits)), means + i, n);
    store(rounded_for<Moment>(square, scrambled(bits)), squares + i, n);
    store(master, masters + i, n);
    if (weights != nullptr) store(master, weights + i, n);
  });
}

using Integers = hn::Vec<hn::RebindToSigned<Floats>>;

// One moment of a run of blocks, as MomentCodes has it. Finding a block's top level is a long chain of instructions,
// so the blocks are encoded in a second loop, where those chains overlap.
template <bool is_signed>
class CodedMoment {
 public:
  static constexpr int64_t most_elements = 8 * moment_block;

  CodedMoment(const Tensor& codes, const Tensor& scales)
      : codes_(codes.row<uint8_t>()), scales_(scales.row<uint16_t>()) {}

  HWY_INLINE Vector decode(int64_t element) const {
    __builtin_prefetch(codes_ + element + most_elements);
    const Integers stored = hn::PromoteTo(integers, hn::LoadU(bytes, codes_ + element));
    const Integers code = is_signed ? hn::And(stored, hn::Set(integers, top_code)) : stored;
    const Integers level = code + hn::Set(integers, (scales_[element / moment_block] >> scale_shift) - top_code);
    const Integers magnitude = hn::IfThenZeroElse(hn::Eq(code, hn::Zero(integers)), hn::ShiftLeft<level_shift>(level));
    return hn::BitCast(floats, is_signed ? hn::Or(magnitude, hn::ShiftLeft<24>(hn::Xor(stored, code))) : magnitude);
  }

  HWY_INLINE void hold(int64_t place, Vector value, Bits noise) {
    const Bits bits = hn::BitCast(words, hn::Abs(value)) + hn::And(noise, hn::Set(words, level_noise_mask));
    const Integers level =
        hn::Min(hn::BitCast(integers, hn::ShiftRight<level_shift>(bits)), hn::Set(integers, infinite_level));
    hn::Store(level, integers, &levels_[place]);
    if constexpr (is_signed)
      hn::Store(hn::IfThenElseZero(hn::RebindMask(integers, hn::Lt(value, splat(0))), hn::Set(integers, 128)), integers,
                &signs_[place]);
  }

  HWY_INLINE void encode(int64_t first, int64_t count) const {
    for (int64_t block = 0; block < count; block += moment_block) {
      Integers top = hn::Zero(integers);
#pragma GCC unroll 8
      for (int64_t i = 0; i < moment_block; i += lanes) top = hn::Max(top, hn::Load(integers, &levels_[block + i]));
      top = hn::MaxOfLanes(integers, top);
      scales_[(first + block) / moment_block] = static_cast<uint16_t>(hn::GetLane(top) << scale_shift);
      const Integers base = top - hn::Set(integers, top_code);
#pragma GCC unroll 8
      for (int64_t i = block; i < block + moment_block; i += lanes) {
        const Integers level = hn::Load(integers, &levels_[i]);
        Integers code = hn::IfThenZeroElse(hn::Eq(level, hn::Zero(integers)),
                                           hn::Max(level - base, hn::Set(integers, is_signed ? 0 : 1)));
        if constexpr (is_signed) code = hn::Or(code, hn::Load(integers, &signs_[i]));
        hn::StoreU(hn::U8FromU32(hn::BitCast(words, code)), bytes, codes_ + first + i);
      }
    }
  }

 private:
  static constexpr hn::Rebind<uint8_t, Floats> bytes{};
  static constexpr int32_t top_code = MomentCodes<is_signed>::top_code;
  static constexpr int scale_shift = level_shift - 16;

  uint8_t* codes_;
  uint16_t* scales_;
  alignas(64) std::array<int32_t, most_elements> levels_;
  alignas(64) std::array<int32_t, is_signed ? most_elements : 0> signs_;
};

// The values have been rounded already.
template <class Element>
HWY_INLINE void store_exact(Vector values, Element* to) {
  if constexpr (std::is_same_v<Element, Bf16>) {
    const Integers bits = hn::BitCast(integers, hn::ShiftRight<16>(hn::BitCast(words, values)));
    hn::StoreU(hn::DemoteTo(half_words, bits), half_words, reinterpret_cast<uint16_t*>(to));
  } else {
    store(values, to);
  }
}

template <class Element, class Master>
void adamw_8bit_run(const AdamSlice& slice, const AdamFactors& factors, float gradient_factor, int64_t first,
                    int64_t end) {
  constexpr int64_t stretch = CodedMoment<true>::most_elements;
  const AdamVectors step(factors, gradient_factor, slice.decayed > 0);
  Master* masters = slice.master.row<Master>();
  const Master* gradients = slice.gradient.row<Master>();
  Element* weights = slice.weights.row<Element>();
  const RoundingNoise noise = slice.noise;
  CodedMoment<true> means(slice.exp_avg, slice.exp_avg_scales);
  CodedMoment<false> squares(slice.exp_avg_sq, slice.exp_avg_sq_scales);
  alignas(64) std::array<uint32_t, stretch> noises;
  alignas(64) std::array<std::array<float, stretch>, 3> exact;  // the new weights and moments, before rounding
  for (; first < end; first += stretch) {
    const int64_t count = std::min(stretch, end - first);
    // Each of these loops is one long chain of instructions. Kept apart, more of their turns overlap.
    for (int64_t i = 0; i < count; i += lanes)
      hn::Store(random_words(noise.key, noise.first + first + i), words, &noises[i]);
    for (int64_t i = 0; i < count; i += lanes) {
      __builtin_prefetch(masters + first + i + stretch);
      __builtin_prefetch(gradients + first + i + stretch);
      Vector master = load(masters + first + i);
      Vector mean = means.decode(first + i);
      Vector square = squares.decode(first + i);
      step.update(master, mean, square, load(gradients + first + i));
      store(master, &exact[0][i]);
      store(mean, &exact[1][i]);
      store(square, &exact[2][i]);
    }
    for (int64_t i = 0; i < count; i += lanes) {
      const Bits bits = hn::Load(words, &noises[i]);
      means.hold(i, load(&exact[1][i]), hn::ShiftLeft<4>(hn::ShiftRight<16>(bits)));
      squares.hold(i, load(&exact[2][i]), scrambled(bits));
      const Vector master = rounded_for<Master>(load(&exact[0][i]), bits);
      store_exact(master, masters + first + i);
      if (weights != nullptr) store(master, weights + first + i);
    }
    means.encode(first, count);
    squares.encode(first, count);
  }
}

inline void adamw(Workers& workers, const AdamSlice& slice, const AdamStep& step, const GradientVerdict& verdict) {
  if (verdict.skip != 0) {
    if (slice.weights) convert(workers, slice.weights, slice.master);
    return;
  }
  const AdamFactors factors(step);
  with_type(slice.weights.type, [&]<class Element>(Element) {
    if (slice.exp_avg_scales) {
      const auto run =
          slice.master.type == DType::fp32 ? adamw_8bit_run<Element, float> : adamw_8bit_run<Element, Bf16>;
      return workers.for_runs(slice.master, [&](int64_t /*row*/, int64_t first, int64_t count) {
        run(slice, factors, verdict.factor, first, first + count);
      });
    }
    with_state_types<Bf16>(slice, [&]<class Master, class Moment>(Master, Moment) {
      workers.for_runs(slice.master, [&](int64_t /*row*/, int64_t first, int64_t count) {
        const int64_t decayed = std::clamp<int64_t>(slice.decayed - first, 0, count);
        adamw_run<Element, Master, Moment>(slice, factors, verdict.factor, first, decayed, /*decays=*/true);
        adamw_run<Element, Master, Moment>(slice, factors, verdict.factor, first + decayed, count - decayed,
                                           /*decays=*/false);
      });
    });
  });
}

}  // namespace shardwise::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
