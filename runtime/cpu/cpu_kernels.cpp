#include "runtime/cpu/cpu_kernels.h"

// Highway compiles this file twice, for AVX2 and AVX-512. Its newer targets have the lower bits.
#define HWY_DISABLED_TARGETS (HWY_AVX3 - 1)
#undef HWY_TARGET_INCLUDE
#define HWY_TARGET_INCLUDE "runtime/cpu/cpu_kernels.cpp"
#include <hwy/foreach_target.h>

#include "runtime/cpu/kernels/activation-inl.h"
#include "runtime/cpu/kernels/adamw-inl.h"
#include "runtime/cpu/kernels/attention/attention-inl.h"
#include "runtime/cpu/kernels/cross_entropy-inl.h"
#include "runtime/cpu/kernels/delta_net-inl.h"
#include "runtime/cpu/kernels/experts-inl.h"
#include "runtime/cpu/kernels/layer_norm-inl.h"
#include "runtime/cpu/kernels/matmul-inl.h"
#include "runtime/cpu/kernels/momentum-inl.h"
#include "runtime/cpu/kernels/nf4-inl.h"
#include "runtime/cpu/kernels/rope-inl.h"
#include "runtime/cpu/kernels/sums-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardwise::HWY_NAMESPACE {
namespace {

namespace kernel = HWY_NAMESPACE;

class CpuKernels final : public Kernels {
 public:
  CpuKernels(int threads, KernelCounts& counts, const InstructionSet& instructions)
      : workers_(threads, counts.tasks), multiplier_{instructions}, counts_(counts) {}

  void choose(const KernelChoices& choices) override { multiplier_.tf32 = choices.tf32; }
  void use_workspace(const Tensor& workspace) override { workers_.use_workspace(workspace); }

  void copy(const Tensor& to, const Tensor& from) override { kernel::copy(workers_, to, from); }
  void set_byte(uint8_t* to, uint8_t value) override { *to = value; }
  void zero(const Tensor& tensor) override { kernel::zero(workers_, tensor); }
  void convert(const Tensor& to, const Tensor& from) override { kernel::convert(workers_, to, from); }
  void transpose(const Tensor& to, const Tensor& from, bool accumulate) override {
    kernel::transpose(workers_, to, from, accumulate);
  }
  void dequantize(const Tensor& out, const Tensor& blocks) override { kernel::dequantize(workers_, out, blocks); }

  void matmul(const Tensor& out, const Tensor& a, const Tensor& b, const MatmulOptions& product) override {
    kernel::matmul(workers_, multiplier_(a.type), out, {a, product.transpose_a}, right_factor(b, product), product);
  }
  void add_column_sums(const Tensor& sums, const Tensor& matrix) override {
    if (sums) kernel::add_column_sums(workers_, sums, matrix);
  }

  void embed(const Tensor& out, const Tensor& table, const Tensor& ids, bool accumulate) override {
    kernel::embed(workers_, out, table, ids, accumulate);
  }
  void embed_backward(const Tensor& table_gradient, const Tensor& ids, const Tensor& out_gradient,
                      int32_t skipped) override {
    kernel::embed_backward(workers_, table_gradient, ids, out_gradient, skipped);
  }

  void sum_rows(const Tensor& out, const Tensor& in, const RowSums& sums) override {
    kernel::sum_rows(workers_, out, in, sums);
  }

  void layer_norm(const Tensor& out, const Tensor& statistics, const Tensor& in, const Norm& norm,
                  float epsilon) override {
    check_norm(norm);
    kernel::layer_norm(workers_, out, statistics, in, norm, epsilon);
  }
  void layer_norm_backward(const Tensor& in_gradient, const Norm& gradients, const Tensor& out_gradient,
                           const Tensor& in, const Tensor& statistics, const Tensor& weight,
                           const Tensor& residual_gradient, const NormColumnSums& column_sums) override {
    check_norm(gradients);
    if (gradients.weight || gradients.bias)
      layer_norm_weight_gradients(workers_, gradients, out_gradient, in, statistics);
    add_column_sums(column_sums.of_residual_gradient, residual_gradient);
    if (!in_gradient) return;
    layer_norm_input_gradient(workers_, in_gradient, out_gradient, in, statistics, weight, residual_gradient,
                              gradients);
    add_column_sums(column_sums.of_in_gradient, in_gradient);
  }

  void activate(const Tensor& out, const Tensor& in, Activation activation) override {
    kernel::activate(workers_, out, in, activation);
  }
  void activate_backward(const Tensor& gradient, const Tensor& in, Activation activation, const Tensor& out,
                         const Tensor& column_sums) override {
    kernel::activate_backward(workers_, gradient, in, activation, out);
    add_column_sums(column_sums, gradient);
  }
  void gate(const Tensor& out, const GatePair& in, Activation activation) override {
    kernel::gate(workers_, out, in, activation);
  }
  void gate_backward(const GatePair& in_gradient, const Tensor& out_gradient, const GatePair& in, Activation activation,
                     const Tensor& out, const Tensor& column_sums) override {
    kernel::gate_backward(workers_, in_gradient, out_gradient, in, activation, out);
    if (!column_sums) return;
    const GatePair sums(column_sums);
    add_column_sums(sums.a, in_gradient.a);
    add_column_sums(sums.b, in_gradient.b);
  }

  void rotate(const Tensor& out, const Tensor& in, const Rope& rope, bool backward) override {
    kernel::rotate(workers_, out, in, rope, backward);
  }

  void dropout_add(const Tensor& out, const Tensor& in, const Tensor& residual, const Dropout& dropout,
                   const Tensor& column_sums) override {
    kernel::dropout_add(workers_, out, in, residual, dropout);
    add_column_sums(column_sums, out);
  }

  void attend(const Tensor& out, const Tensor& logsumexp, const Tensor& qkv, const Attention& attention) override {
    kernel::attend(workers_, multiplier_(qkv.type), out, logsumexp, qkv, attention);
  }
  void attend_backward(const Tensor& qkv_gradient, const Tensor& out_gradient, const Tensor& out,
                       const Tensor& logsumexp, const Tensor& qkv, const Attention& attention,
                       const Tensor& column_sums) override {
    kernel::attend_backward(workers_, multiplier_(qkv.type), {qkv_gradient, out_gradient, out, logsumexp}, qkv,
                            attention);
    add_column_sums(column_sums, qkv_gradient);
  }

  void cross_entropy(const Tensor& losses, const Tensor& gradient, const Tensor& logits, const Tensor& targets,
                     float weight, const Tensor& token_weights) override {
    kernel::cross_entropy(workers_, losses, gradient, logits, targets, weight, token_weights);
  }

  void score_samples(const SampleScores& tensors, const SampleLoss& loss) override {
    const SampleScorer<float> score(tensors, loss);
    for (int64_t sample = 0; sample < score.samples; ++sample) score(sample);
  }

  void round_stochastically(const Tensor& to, const Tensor& from, const RoundingNoise& noise) override {
    kernel::round_stochastically(workers_, to, from, noise);
  }

  void add_sum(ExactSum* total, const Tensor& values) override { *total += sum_all<false>(workers_, values); }
  void add_squares(ExactSum* total, const Tensor& values) override { *total += sum_all<true>(workers_, values); }
  void sum_parts(const Tensor& sum, const Tensor& parts, const Tensor& own, int64_t own_row, bool accumulate) override {
    kernel::sum_parts(workers_, sum, parts, own, own_row, accumulate);
  }

  void add_totals(const Tensor& sum, const Tensor& ranks) override {
    TotalsTable(ranks).combine_into(sum.row<int64_t>());
  }
  void finalize_step(const Tensor& result, const Tensor& ranks, const GradientScaling& scaling) override {
    TotalsTable(ranks).finalize(*result.row<StepResult>(), terms_in(result), scaling);
  }

  void adamw(const AdamSlice& slice, const AdamStep& step, const GradientVerdict* verdict) override {
    ++counts_.optimizer_launches;
    kernel::adamw(workers_, slice, step, *verdict);
  }

  void momentum_update(const MomentumSlice& slice, const MomentumStep& step, const GradientVerdict* verdict) override {
    ++counts_.optimizer_launches;
    kernel::momentum_update(workers_, slice, step, *verdict);
  }
  void find_unit_factor(GradientVerdict* verdict, const ExactSum* squares) override {
    *verdict = unit_factor(*squares);
  }

  ExpertKernels& experts() override { return experts_; }
  DeltaNetKernels& delta_net() override { return delta_net_; }

 private:
  Workers workers_;
  Multiplier multiplier_;
  CpuExpertKernels experts_{workers_, multiplier_};
  CpuDeltaNetKernels delta_net_{workers_};
  KernelCounts& counts_;
};

[[maybe_unused]] std::unique_ptr<Kernels> make_kernels(int threads, KernelCounts& counts,
                                                       const InstructionSet& instructions) {
  return std::make_unique<CpuKernels>(threads, counts, instructions);
}

}  // namespace
}  // namespace shardwise::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#if HWY_ONCE
namespace shardwise {

std::unique_ptr<Kernels> make_cpu_kernels(int threads, KernelCounts& counts, const InstructionSet& instructions) {
  if (!instructions.avx512) return N_AVX2::make_kernels(threads, counts, instructions);
#ifdef SHARDWISE_AVX2_ONLY
  throw std::runtime_error("this sanitized build has no AVX-512 kernels. Run CMake again on this machine.");
#else
  return N_AVX3::make_kernels(threads, counts, instructions);
#endif
}

// The most that any CPU's kernels carve, so that a plan is the same on all of them.
int64_t cpu_workspace_bytes(const KernelNeeds& needs, int threads) {
  using namespace N_AVX2;
  const auto bytes = [](const auto& carve) {
    Carver memory;
    carve(memory);
    return round_up(memory.used(), alignment_bytes);
  };
  int64_t each = std::max({bytes([](Carver& memory) { return N_AVX3::PackedScratch(memory); }),
                           bytes([](Carver& memory) { return PairScratch(memory, Arithmetic::int16); }),
                           bytes([](Carver& memory) { return LibraryScratch(memory); })});
  if (needs.head_size == 0) return threads * each;
  for (const Arithmetic arithmetic : {Arithmetic::fp32, Arithmetic::int16, Arithmetic::library}) {
    const auto tiles = [&](Carver& memory) {
      return AttentionTiles(memory, arithmetic, needs.longest_row, round_up(needs.head_size, 2 * N_AVX3::lanes));
    };
    each = std::max({each, bytes([&](Carver& memory) { return ForwardScratch(tiles(memory)); }),
                     bytes([&](Carver& memory) { return BackwardScratch(tiles(memory)); })});
  }
  return threads * each + bytes([&](Carver& memory) {
           return take_group_sums(memory, needs.longest_row, needs.head_size, needs.group);
         });
}

}  // namespace shardwise
#endif
