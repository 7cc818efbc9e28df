// MomentumStep in one pass. Each operation is the CPU kernel's, in its order.
#include "runtime/cuda/kernels/packs.cuh"
#include "runtime/numerics/optimizer_maths.h"

namespace shardwise::cuda {
namespace {

// A flat tensor whose type is chosen at launch. All threads take the same branch.
struct AnyRow {
  AnyRow(const Tensor& tensor) : as_fp32(tensor), as_bf16(tensor), as_fp16(tensor), type(tensor.type) {}  // converts

  __device__ explicit operator bool() const { return static_cast<bool>(as_fp32); }
  __device__ Pack load(const Place& place) const {
    if (!as_fp32) return {};
    if (type == DType::fp32) return as_fp32.load(place);
    return type == DType::bf16 ? as_bf16.load(place) : as_fp16.load(place);
  }
  __device__ void store(const Place& place, const Pack& pack) const {
    if (!as_fp32) return;
    if (type == DType::fp32) return as_fp32.store(place, pack);
    type == DType::bf16 ? as_bf16.store(place, pack) : as_fp16.store(place, pack);
  }

  Matrix<float> as_fp32;
  Matrix<Bf16> as_bf16;
  Matrix<Fp16> as_fp16;
  DType type;
};

__global__ void momentum_kernel(AnyRow master, AnyRow momenta, AnyRow gradients, AnyRow result, RoundingNoise noise,
                                MomentumStep step, const GradientVerdict* verdict) {
  const Place place(gradients.as_fp32);
  if (!place.inside) return;
  Pack weight = master.load(place);
  if (verdict->skip != 0) return result.store(place, weight);
  Pack momentum = momenta.load(place);
  Pack update = gradients.load(place);
  const float factor = step.uses_factor ? verdict->factor : 1;
  each([&](int i) {
    const float gradient = fmaf(step.penalty, weight[i], update[i] * factor);
    update[i] = fmaf(step.m_to_update, momentum[i], step.g_to_update * gradient);
    if (step.takes_sign) update[i] = update[i] == 0 ? 0 : copysignf(1, update[i]);
    momentum[i] = fmaf(step.m_to_m, momentum[i], step.g_to_m * gradient);
    weight[i] -= fmaf(step.rate, update[i], step.shrink * weight[i]);
    const uint32_t bits = noise.bits(place.column + i);
    if (master.type == DType::bf16) weight[i] = rounded_stochastically(weight[i], bits);
    if (momenta.type == DType::bf16) momentum[i] = rounded_stochastically(momentum[i], exp_avg_noise(bits));
  });
  master.store(place, weight);
  momenta.store(place, momentum);
  each([&](int i) { update[i] = master ? weight[i] : update[i]; });
  result.store(place, update);
}

__global__ void unit_factor_kernel(GradientVerdict* verdict, const ExactSum* squares) {
  *verdict = unit_factor(*squares);
}

}  // namespace

void momentum_update(const Queue& queue, const MomentumSlice& slice, const MomentumStep& step,
                     const GradientVerdict* verdict) {
  launch(queue, "momentum update", momentum_kernel, pack_grid(slice.gradient), slice.master, slice.momentum,
         slice.gradient, slice.result, slice.noise, step, verdict);
}

void find_unit_factor(const Queue& queue, GradientVerdict* verdict, const ExactSum* squares) {
  launch(queue, "unit factor", unit_factor_kernel, {1, 1}, verdict, squares);
}

}  // namespace shardwise::cuda
