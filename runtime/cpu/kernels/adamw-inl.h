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

template <class Element>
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
  float* masters = slice.master.row<float>() + first;
  float* means = slice.first_moment.row<float>() + first;
  float* squares = slice.second_moment.row<float>() + first;
  const float* gradients = slice.gradient.row<float>() + first;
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
    store(mean, means + i, n);
    store(square, squares + i, n);
    store(master, masters + i, n);
    if (weights != nullptr) store(master, weights + i, n);
  });
}

inline void adamw(Workers& workers, const AdamSlice& slice, const AdamStep& step, const StepResult& result) {
  if (result.skip != 0) {
    if (slice.weights) convert(workers, slice.weights, slice.master);
    return;
  }
  const AdamFactors factors(step);
  with_type(slice.weights.type, [&]<class Element>(Element) {
    workers.for_runs(slice.master, [&](int64_t /*row*/, int64_t first, int64_t count) {
      const int64_t decayed = std::clamp<int64_t>(slice.decayed - first, 0, count);
      adamw_run<Element>(slice, factors, result.gradient_factor, first, decayed, /*decays=*/true);
      adamw_run<Element>(slice, factors, result.gradient_factor, first + decayed, count - decayed, /*decays=*/false);
    });
  });
}

}  // namespace shardwise::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
