// The step's norm, clipping and overflow check, and AdamW in one pass. Each operation is the CPU kernel's, in its
// order, so that an offloaded optimizer rounds as this one does.
#include "runtime/cuda/kernels/packs.cuh"
#include "runtime/numerics/optimizer_maths.h"

namespace shardwise::cuda {
namespace {

__global__ void finalize_step_kernel(StepResult* result, const RankTotals* ranks, size_t count,
                                     GradientScaling scaling) {
  compute_step_result(*result, ranks, count, scaling);
}

template <class Element>
struct Slice {
  Matrix<float> master, first_moment, second_moment, gradient;
  Matrix<Element> weights;
  int64_t decayed;
};

template <class Element>
__global__ void adamw_kernel(Slice<Element> slice, AdamFactors factors, const StepResult* result) {
  const Place place(slice.master);
  if (!place.inside) return;
  Pack master = slice.master.load(place);
  if (result->skip == 0) {
    Pack mean = slice.first_moment.load(place);
    Pack square = slice.second_moment.load(place);
    const Pack raw = slice.gradient.load(place);
    const float gradient_factor = result->gradient_factor;
    each([&](int i) {
      const bool decays = place.column + i < slice.decayed;
      const float gradient = fmaf(decays ? factors.penalty : 0, master[i], raw[i] * gradient_factor);
      mean[i] = fmaf(factors.first_share, gradient - mean[i], mean[i]);
      square[i] = fmaf(factors.second_share, fmaf(gradient, gradient, -square[i]), square[i]);
      const float direction = mean[i] / fmaf(sqrtf(square[i]), factors.root_correction, factors.epsilon);
      master[i] -= fmaf(factors.step_size, direction, (decays ? factors.shrink : 0) * master[i]);
    });
    slice.first_moment.store(place, mean);
    slice.second_moment.store(place, square);
    slice.master.store(place, master);
  }
  if (slice.weights) slice.weights.store(place, master);
}

}  // namespace

void finalize_step(const Queue& queue, StepResult* result, std::span<const RankTotals> ranks,
                   const GradientScaling& scaling) {
  launch(queue, "finalize step", finalize_step_kernel, {1, 1}, result, ranks.data(), ranks.size(), scaling);
}

void adamw(const Queue& queue, const AdamSlice& slice, const AdamStep& step, const StepResult* result) {
  with_type(slice.weights.type, [&]<class Element>(Element) {
    launch(queue, "AdamW", adamw_kernel<Element>, pack_grid(slice.master),
           {slice.master, slice.first_moment, slice.second_moment, slice.gradient, slice.weights, slice.decayed},
           AdamFactors(step), result);
  });
}

}  // namespace shardwise::cuda
