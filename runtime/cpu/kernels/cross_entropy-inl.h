// Softmax cross-entropy and its gradient, in one visit to each row of logits.
#if defined(SHARDWISE_KERNELS_CROSS_ENTROPY_TOGGLE) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDWISE_KERNELS_CROSS_ENTROPY_TOGGLE
#undef SHARDWISE_KERNELS_CROSS_ENTROPY_TOGGLE
#else
#define SHARDWISE_KERNELS_CROSS_ENTROPY_TOGGLE
#endif

#include "runtime/cpu/kernels/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardwise::HWY_NAMESPACE {

// Leaves exp(logit - maximum) in the row, and returns the loss and the sum of those values.
inline std::pair<float, float> exponentiate_row(float* logits, int64_t classes, int32_t target) {
  const float maximum = largest(logits, classes);
  const float margin = maximum - logits[target];
  // Summed in runs: one fp32 sum over a whole vocabulary would lose its small terms.
  constexpr int64_t run = 1024;
  double sum = 0;
  for (int64_t first = 0; first < classes; first += run) {
    float* values = logits + first;
    Vector partial = splat(0);
    for_vectors(std::min(run, classes - first), [=, &partial](int64_t i, int64_t n) {
      const Vector value = first_lanes(exponential(load(values + i, n) - splat(maximum)), n, 0);
      partial += value;
      store(value, values + i, n);
    });
    sum += lane_sum(partial);
  }
  return {static_cast<float>(margin + std::log(sum)), static_cast<float>(sum)};
}

inline void cross_entropy(Workers& workers, const Tensor& losses, const Tensor& gradient, const Tensor& logits,
                          const Tensor& targets, float weight, const Tensor& token_weights) {
  const int64_t classes = logits.columns;
  workers.for_rows(logits, [&](int64_t token) {
    const int32_t target = *targets.row<int32_t>(token);
    if (target == no_target) {
      *losses.row<float>(token) = 0;
      if (gradient) std::memset(gradient.row(token), 0, classes * size_of(gradient.type));
      return;
    }
    expect(target >= 0 && target < classes, "a target lies outside the vocabulary");
    float* values = logits.row<float>(token);
    const auto [loss, sum] = exponentiate_row(values, classes, target);
    *losses.row<float>(token) = loss;
    if (!gradient) return;
    values[target] -= sum;
    const Vector factor = splat((token_weights ? weight * *token_weights.row<float>(token) : weight) / sum);
    with_type(gradient.type, [&]<class Element>(Element) {
      // Upwards, since a 16-bit gradient may lie on the first half of the row.
      Element* out = gradient.row<Element>(token);
      for_vectors(classes, [=](int64_t i, int64_t n) { store(load(values + i, n) * factor, out + i, n); });
    });
  });
}

}  // namespace shardwise::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
