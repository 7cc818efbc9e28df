// The step's norm, clipping and overflow check, and AdamW in one pass. Each operation is the CPU kernel's, in its
// order, so that an offloaded optimizer rounds as this one does.
#include "runtime/cuda/kernels/packs.cuh"
#include "runtime/numerics/optimizer_maths.h"

namespace shardwise::cuda {
namespace {

__global__ void add_totals_kernel(int64_t* sum, TotalsTable ranks) { ranks.combine_into(sum); }

__global__ void finalize_step_kernel(StepResult* result, int64_t* terms, TotalsTable ranks, GradientScaling scaling) {
  ranks.finalize(*result, terms, scaling);
}

__global__ void round_stochastically_kernel(Matrix<Bf16> to, Matrix<float> from, RoundingNoise noise) {
  const Place place(to);
  if (!place.inside) return;
  Pack values = from.load(place);
  each([&](int i) { values[i] = rounded_stochastically(values[i], noise.bits(place.column + i)); });
  to.store(place, values);
}

template <class Element, class Master, class Moment>
struct Slice {
  Matrix<Master> master;
  Matrix<Moment> exp_avg, exp_avg_sq;
  Matrix<Master> gradient;
  Matrix<Element> weights;
  int64_t decayed;
  RoundingNoise noise;
};

template <class Element, class Master, class Moment>
__global__ void adamw_kernel(Slice<Element, Master, Moment> slice, AdamFactors factors,
                             const GradientVerdict* verdict) {
  const Place place(slice.master);
  if (!place.inside) return;
  Pack master = slice.master.load(place);
  if (verdict->skip == 0) {
    Pack mean = slice.exp_avg.load(place);
    Pack square = slice.exp_avg_sq.load(place);
    const Pack raw = slice.gradient.load(place);
    const float gradient_factor = verdict->factor;
    each([&](int i) {
      const bool decays = place.column + i < slice.decayed;
      const float gradient = fmaf(decays ? factors.penalty : 0, master[i], raw[i] * gradient_factor);
      mean[i] = fmaf(factors.first_share, gradient - mean[i], mean[i]);
      square[i] = fmaf(factors.second_share, fmaf(gradient, gradient, -square[i]), square[i]);
      const float direction = mean[i] / fmaf(sqrtf(square[i]), factors.root_correction, factors.epsilon);
      master[i] -= fmaf(factors.step_size, direction, (decays ? factors.shrink : 0) * master[i]);
      const uint32_t noise = slice.noise.bits(place.column + i);
      if constexpr (std::is_same_v<Master, Bf16>) master[i] = rounded_stochastically(master[i], noise);
      if constexpr (std::is_same_v<Moment, Bf16>) {
        mean[i] = rounded_stochastically(mean[i], exp_avg_noise(noise));
        square[i] = rounded_stochastically(square[i], exp_avg_sq_noise(noise));
      }
    });
    slice.exp_avg.store(place, mean);
    slice.exp_avg_sq.store(place, square);
    slice.master.store(place, master);
  }
  if (slice.weights) slice.weights.store(place, master);
}

}  // namespace

void add_totals(const Queue& queue, const Tensor& sum, const Tensor& ranks) {
  launch(queue, "add totals", add_totals_kernel, {1, 1}, sum.row<int64_t>(), TotalsTable(ranks));
}

void finalize_step(const Queue& queue, const Tensor& result, const Tensor& ranks, const GradientScaling& scaling) {
  launch(queue, "finalize step", finalize_step_kernel, {1, 1}, result.row<StepResult>(), terms_in(result),
         TotalsTable(ranks), scaling);
}

void round_stochastically(const Queue& queue, const Tensor& to, const Tensor& from, const RoundingNoise& noise) {
  launch(queue, "stochastic rounding", round_stochastically_kernel, pack_grid(to), to, from, noise);
}

void adamw(const Queue& queue, const AdamSlice& slice, const AdamStep& step, const GradientVerdict* verdict) {
  with_type(slice.weights.type, [&]<class Element>(Element) {
    with_state_types<Bf16>(slice, [&]<class Master, class Moment>(Master, Moment) {
      launch(queue, "AdamW", adamw_kernel<Element, Master, Moment>, pack_grid(slice.master),
             {slice.master, slice.exp_avg, slice.exp_avg_sq, slice.gradient, slice.weights, slice.decayed, slice.noise},
             AdamFactors(step), verdict);
    });
  });
}

}  // namespace shardwise::cuda
