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
        Vector total = accumulate ? load(out + i, n) : splat(0);
        for (int64_t rank = 0; rank < ranks; ++rank)
          total += load((rank == own_row ? mine : others + rank * stride) + i, n);
        store(total, out + i, n);
      });
    });
  });
}

// In double precision: the square of a scaled gradient can overflow fp32.
template <bool squared>
HWY_INLINE double block_sum(const float* values) {
  const hn::Repartition<double, Floats> doubles;
  const hn::Half<Floats> half;
  SumLanes sums{};
  for (size_t first = 0; first < sums.size(); first += lanes / 2) {
    auto sum = hn::Zero(doubles);
    for (size_t at = first; at < sum_block; at += sums.size()) {
      const auto x = hn::PromoteTo(doubles, hn::LoadU(half, values + at));
      sum = squared ? hn::MulAdd(x, x, sum) : sum + x;
    }
    hn::StoreU(sum, doubles, &sums[first]);
  }
  return folded(sums);
}

template <bool squared>
ExactSum sum_all(Workers& workers, const Tensor& values) {
  std::array<ExactSum, 128> partials{};
  const int64_t length = values.elements() / sum_block * sum_block;
  const int64_t run = round_up(divide_up(length + 1, std::ssize(partials)), workers.grain_for(length));
  workers.for_each(divide_up(length, run), [&](int64_t index) {
    const int64_t end = std::min(length, (index + 1) * run);
    for (int64_t first = index * run; first < end; first += sum_block)
      partials[index].add(block_sum<squared>(values.row<float>() + first));
  });
  std::array<float, sum_block> tail{};
  std::copy(values.row<float>() + length, values.row<float>() + values.elements(), tail.begin());
  ExactSum total;
  total.add(block_sum<squared>(tail.data()));
  for (const ExactSum& partial : partials) total += partial;
  return total;
}

}  // namespace shardwise::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
