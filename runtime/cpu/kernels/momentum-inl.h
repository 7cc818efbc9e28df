// MomentumStep in one pass over memory. The tensors may have any types, so each goes through fp32 in the L1 cache.
#if defined(SHARDWISE_KERNELS_MOMENTUM_TOGGLE) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDWISE_KERNELS_MOMENTUM_TOGGLE
#undef SHARDWISE_KERNELS_MOMENTUM_TOGGLE
#else
#define SHARDWISE_KERNELS_MOMENTUM_TOGGLE
#endif

#include "runtime/cpu/kernels/adamw-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardwise::HWY_NAMESPACE {

constexpr int64_t momentum_stretch = 256;

inline void momentum_stretch_update(const MomentumSlice& slice, const MomentumStep& step, float factor, int64_t first,
                                    int64_t count) {
  std::array<float, 3 * momentum_stretch> memory{};
  const Tensor wide = Tensor::dense(memory.data(), DType::fp32, 3, momentum_stretch).column_range(0, count);
  const std::array tensors{slice.master, slice.momentum, slice.gradient};
  for (int64_t row = 0; row < 3; ++row) {
    const Tensor& tensor = tensors.at(row);
    if (!tensor) continue;
    convert_block(wide.row_range(row, 1), tensor.column_range(first, count));
    for (int64_t byte = 0; byte < count * size_of(tensor.type); byte += 64)
      __builtin_prefetch(tensor.column_range(first + 2 * count, 0).data + byte);
  }
  const bool rounds_master = slice.master.type == DType::bf16;
  const bool rounds_momentum = slice.momentum.type == DType::bf16;
  for (int64_t i = 0; i < count; i += lanes) {
    Vector weight = load(&memory[i]);
    Vector momentum = load(&memory[momentum_stretch + i]);
    const Vector gradient =
        hn::MulAdd(splat(step.penalty), weight, load(&memory[2 * momentum_stretch + i]) * splat(factor));
    Vector update = hn::MulAdd(splat(step.m_to_update), momentum, splat(step.g_to_update) * gradient);
    if (step.takes_sign) update = hn::IfThenZeroElse(hn::Eq(update, splat(0)), hn::CopySign(splat(1), update));
    momentum = hn::MulAdd(splat(step.m_to_m), momentum, splat(step.g_to_m) * gradient);
    weight -= hn::MulAdd(splat(step.rate), update, splat(step.shrink) * weight);
    if (rounds_master || rounds_momentum) {
      const Bits bits = random_words(slice.noise.key, slice.noise.first + first + i);
      if (rounds_master) weight = rounded_for<Bf16>(weight, bits);
      if (rounds_momentum) momentum = rounded_for<Bf16>(momentum, hn::ShiftRight<16>(bits));
    }
    store(slice.master ? weight : update, &memory[i]);
    store(momentum, &memory[momentum_stretch + i]);
  }
  for (const auto& [tensor, row] : {std::pair{slice.master, 0}, {slice.momentum, 1}, {slice.result, 0}}) {
    if (tensor) convert_block(tensor.column_range(first, count), wide.row_range(row, 1));
  }
}

inline void momentum_update(Workers& workers, const MomentumSlice& slice, const MomentumStep& step,
                            const GradientVerdict& verdict) {
  if (verdict.skip != 0) {
    if (slice.result) slice.master ? convert(workers, slice.result, slice.master) : zero(workers, slice.result);
    return;
  }
  workers.for_runs(slice.gradient, [&](int64_t /*row*/, int64_t first, int64_t count) {
    for (int64_t done = 0; done < count; done += momentum_stretch)
      momentum_stretch_update(slice, step, step.uses_factor ? verdict.factor : 1, first + done,
                              std::min(momentum_stretch, count - done));
  });
}

}  // namespace shardwise::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
