// The step's norm, clipping and overflow check, and AdamW in one pass. Each operation is the CPU kernel's, in its
// order, so that an offloaded optimizer rounds as this one does.
#include "runtime/cuda/kernels/packs.cuh"
#include "runtime/numerics/moment_codes.h"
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

__device__ __forceinline__ void adam_step(float& master, float& mean, float& square, float raw,
                                          const AdamFactors& factors, bool decays) {
  const float gradient = fmaf(decays ? factors.penalty : 0, master, raw);
  mean = fmaf(factors.first_share, gradient - mean, mean);
  square = fmaf(factors.second_share, fmaf(gradient, gradient, -square), square);
  const float direction = mean / fmaf(sqrtf(square), factors.root_correction, factors.epsilon);
  master -= fmaf(factors.step_size, direction, (decays ? factors.shrink : 0) * master);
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
      adam_step(master[i], mean[i], square[i], raw[i] * gradient_factor, factors, place.column + i < slice.decayed);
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

// One moment in 8 bits. A thread has the eight codes of its pack, and eight lanes share a block.
template <bool is_signed>
struct CodedMoment {
  using Codes = MomentCodes<is_signed>;
  static constexpr int block_lanes = moment_block / pack_size;

  __device__ static int32_t largest(int32_t level) {
    return across_lanes<block_lanes>(level, [](int32_t a, int32_t b) { return a > b ? a : b; });
  }

  // All lanes of the warp must call these two. Only a block's first lane touches its scale.
  __device__ Pack load(const Place& place) const {
    const uint64_t stored = place.inside ? codes[place.column / pack_size] : 0;
    const bool has_scale = place.inside && threadIdx.x % block_lanes == 0;
    const int32_t top = largest(has_scale ? Codes::level_of_scale(widened(scales[place.column / moment_block])) : 0);
    Pack values;
    each([&](int i) { values[i] = Codes::decode(static_cast<uint8_t>(stored >> (8 * i)), top); });
    return values;
  }

  template <class NoiseAt>
  __device__ void store(const Place& place, const Pack& values, const NoiseAt& noise_at) const {
    int32_t levels[pack_size];
    int32_t top = 0;
    each([&](int i) {
      levels[i] = Codes::level_of(values[i], noise_at(i));
      top = levels[i] > top ? levels[i] : top;
    });
    top = largest(top);
    if (!place.inside) return;
    uint64_t stored = 0;
    each([&](int i) { stored |= uint64_t{Codes::encode(values[i], levels[i], top)} << (8 * i); });
    codes[place.column / pack_size] = stored;
    if (threadIdx.x % block_lanes == 0) assign(scales[place.column / moment_block], Codes::magnitude_at(top));
  }

  uint64_t* codes;
  Bf16* scales;
};

template <class Element, class Master>
__global__ void adamw_8bit_kernel(Matrix<Master> masters, Matrix<Master> gradients, Matrix<Element> weights,
                                  CodedMoment<true> means, CodedMoment<false> squares, RoundingNoise noise,
                                  AdamFactors factors, bool decays, const GradientVerdict* verdict) {
  const Place place(masters);
  Pack master = place.inside ? masters.load(place) : Pack{};
  if (verdict->skip == 0) {
    Pack mean = means.load(place);
    Pack square = squares.load(place);
    const Pack raw = place.inside ? gradients.load(place) : Pack{};
    const float gradient_factor = verdict->factor;
    uint32_t bits[pack_size];
    each([&](int i) {
      adam_step(master[i], mean[i], square[i], raw[i] * gradient_factor, factors, decays);
      bits[i] = noise.bits(place.column + i);
      if constexpr (std::is_same_v<Master, Bf16>) master[i] = rounded_stochastically(master[i], bits[i]);
    });
    means.store(place, mean, [&](int i) { return first_level_noise(bits[i]); });
    squares.store(place, square, [&](int i) { return exp_avg_sq_noise(bits[i]); });
    if (place.inside) masters.store(place, master);
  }
  if (place.inside && weights) weights.store(place, master);
}

template <class Element, class Master>
void adamw_8bit(const Queue& queue, const AdamSlice& slice, const AdamStep& step, const GradientVerdict* verdict) {
  launch(queue, "AdamW in 8 bits", adamw_8bit_kernel<Element, Master>,
         {block_count(divide_up(slice.master.columns, int64_t{block_size} * pack_size)), block_size}, slice.master,
         slice.gradient, slice.weights, {slice.exp_avg.row<uint64_t>(), slice.exp_avg_scales.row<Bf16>()},
         {slice.exp_avg_sq.row<uint64_t>(), slice.exp_avg_sq_scales.row<Bf16>()}, slice.noise, AdamFactors(step),
         slice.decayed > 0, verdict);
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
    if (slice.exp_avg_scales) {
      return (slice.master.type == DType::fp32 ? adamw_8bit<Element, float> : adamw_8bit<Element, Bf16>)(queue, slice,
                                                                                                         step, verdict);
    }
    with_state_types<Bf16>(slice, [&]<class Master, class Moment>(Master, Moment) {
      launch(queue, "AdamW", adamw_kernel<Element, Master, Moment>, pack_grid(slice.master),
             {slice.master, slice.exp_avg, slice.exp_avg_sq, slice.gradient, slice.weights, slice.decayed, slice.noise},
             AdamFactors(step), verdict);
    });
  });
}

}  // namespace shardwise::cuda
