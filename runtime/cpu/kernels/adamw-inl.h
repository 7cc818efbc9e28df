// AdamW in one pass: unscale and clip the gradient, update both moments and the master weight, round the copy.
#if defined(SHARDWISE_KERNELS_ADAMW_TOGGLE) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDWISE_KERNELS_ADAMW_TOGGLE
#undef SHARDWISE_KERNELS_ADAMW_TOGGLE
#else
#define SHARDWISE_KERNELS_ADAMW_TOGGLE
#endif

#include "runtime/cpu/kernels/copy-inl.h"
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

template <class Element, class Master, class Moment>
void adamw_run(const AdamSlice& slice, const AdamFactors& factors, float gradient_factor, int64_t first, int64_t count,
               bool decays) {
  const Vector factor = splat(gradient_factor);
  const Vector penalty = splat(decays ? factors.penalty : 0);
  const Vector shrink = splat(decays ? factors.shrink : 0);
  const Vector first_share = splat(factors.first_share);
  const Vector second_share = splat(factors.second_share);
  const Vector step_size = splat(factors.step_size);
  const Vector root_correction = splat(factors.root_correction);
  const Vector epsilon = splat(factors.epsilon);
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
    const Vector gradient = hn::MulAdd(penalty, master, load(gradients + i, n) * factor);
    mean = hn::MulAdd(first_share, gradient - mean, mean);
    square = hn::MulAdd(second_share, hn::MulSub(gradient, gradient, square), square);
    const Vector direction = mean / hn::MulAdd(hn::Sqrt(square), root_correction, epsilon);
    master -= hn::MulAdd(step_size, direction, shrink * master);
    const Bits bits = random_words(noise.key, noise.first + first + i);
    master = rounded_for<Master>(master, bits);
    store(rounded_for<Moment>(mean, hn::ShiftRight<16>(bits)), means + i, n);
    store(rounded_for<Moment>(square, scrambled(bits)), squares + i, n);
    store(master, masters + i, n);
    if (weights != nullptr) store(master, weights + i, n);
  });
}

inline void adamw(Workers& workers, const AdamSlice& slice, const AdamStep& step, const GradientVerdict& verdict) {
  if (verdict.skip != 0) {
    if (slice.weights) convert(workers, slice.weights, slice.master);
    return;
  }
  const AdamFactors factors(step);
  with_type(slice.weights.type, [&]<class Element>(Element) {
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
