// Sums of gradients and losses: across ranks' parts, and down to one number.
#if defined(SHARDWISE_KERNELS_SUMS_TOGGLE) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDWISE_KERNELS_SUMS_TOGGLE
#undef SHARDWISE_KERNELS_SUMS_TOGGLE
#else
#define SHARDWISE_KERNELS_SUMS_TOGGLE
#endif

#include "runtime/cpu/kernels/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardwise::HWY_NAMESPACE {

inline void sum_parts(Workers& workers, const Tensor& sum, const Tensor& parts, const Tensor& own, int64_t own_row,
                      bool accumulate) {
  with_type(parts.type, [&]<class Element>(Element) {
    workers.for_runs(sum, [&](int64_t /*row*/, int64_t first, int64_t count) {
      float* out = sum.row<float>() + first;
      const Element* mine = own.row<Element>() + first;
      const Element* others = parts.row<Element>() + first;
      const int64_t ranks = parts.rows;
      const int64_t stride = parts.stride;
      for_vectors(count, [=](int64_t i, int64_t n) {
        Vector total = splat(0);
        for (int64_t rank = 0; rank < ranks; ++rank)
          total += load((rank == own_row ? mine : others + rank * stride) + i, n);
        store(accumulate ? load(out + i, n) + total : total, out + i, n);
      });
    });
  });
}

// In double precision: the square of a scaled gradient can overflow fp32.
template <bool squared>
double sum_run(const float* values, int64_t length) {
  const hn::Repartition<double, Floats> doubles;
  const hn::Half<Floats> half;
  auto low = hn::Zero(doubles);
  auto high = hn::Zero(doubles);
  for_vectors(length, [&](int64_t i, int64_t n) {
    const Vector x = load(values + i, n);
    const auto lower = hn::PromoteTo(doubles, hn::LowerHalf(half, x));
    const auto upper = hn::PromoteTo(doubles, hn::UpperHalf(half, x));
    low = squared ? hn::MulAdd(lower, lower, low) : low + lower;
    high = squared ? hn::MulAdd(upper, upper, high) : high + upper;
  });
  return hn::GetLane(hn::SumOfLanes(doubles, low + high));
}

template <bool squared>
double sum_all(Workers& workers, const Tensor& values) {
  std::array<double, 64> partials{};
  const int64_t length = values.elements();
  const int64_t run = round_up(divide_up(length + 1, std::ssize(partials)), Workers::grain);
  workers.for_each(divide_up(length, run), [&](int64_t index) {
    partials[index] = sum_run<squared>(values.row<float>() + index * run, std::min(run, length - index * run));
  });
  double total = 0;
  for (const double partial : partials) total += partial;
  return total;
}

}  // namespace shardwise::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
