// All that a back end computes, bound to one stream: the operations of layers, and those of the runtime itself.
#pragma once

#include <cstdint>

#include "runtime/layer_kernels.h"
#include "runtime/numerics/elements.h"
#include "runtime/numerics/exact_sum.h"
#include "runtime/numerics/stochastic_rounding.h"
#include "runtime/optimizer.h"

namespace shardwise {

// Throws unless the shapes and types of a matrix multiplication go together.
void check_matmul(const Tensor& out, const Tensor& a, const Tensor& b, const MatmulOptions& product);
// The same for ExpertKernels::grouped_matmul. Returns the rows of one of the stacked matrices.
int64_t check_grouped_matmul(const Tensor& out, const Tensor& a, const Tensor& b, const Tensor& offsets,
                             const MatmulOptions& product);
// Throws for an RMSNorm with a bias.
void check_norm(const Norm& norm);

// What one rank adds up during a step. In memory it is followed by an ExactSum for each of the model's loss terms.
struct RankTotals {
  ExactSum squares{};       // of the rank's share of the gradient, loss scale included
  ExactSum host_squares{};  // the part of those squares that the host has added up
  int64_t request = 0;      // What the rank asks of all ranks after the step, such as to save. The largest number wins.
};

struct GradientScaling {
  double loss_scale = 1;
  double clip_norm = 0;  // 0: no clipping
  bool has_targets = true;
  bool divides_by_second_term = false;  // The gradient has yet to be divided by that loss term's sum.
};

// The step's gradient norm, clipping and overflow, from all ranks' totals. It stays in the plan's memory, so that no
// launch waits for it. There it is followed by the sum of each loss term over all ranks.
struct StepResult {
  double norm = 0;
  GradientVerdict verdict{};
  int64_t request = 0;
};

struct AdamStep {
  double rate = 0;
  double beta1 = 0;
  double beta2 = 0;
  double epsilon = 0;
  double weight_decay = 0;
  double first_correction = 1;  // 1 - beta1^t
  double second_correction = 1;
  bool decoupled = true;
};

// The tensors that one AdamW launch updates. All are flat, and equally long. The master weights and the gradient have
// one type, and so have the moments. That is fp32, or bf16, to which the results are rounded stochastically.
struct AdamSlice {
  Tensor master{};
  Tensor exp_avg{};
  Tensor exp_avg_sq{};
  Tensor gradient{};
  Tensor weights{};     // optional: gets the master weights in its own type, even on a skipped step
  int64_t decayed = 0;  // weight decay applies to this many leading elements
  RoundingNoise noise{};
  // If these are present, the two moments are bytes, as moment_codes.h has them. The slice is then whole
  // blocks, and `decayed` is all of it or none.
  Tensor exp_avg_scales{};
  Tensor exp_avg_sq_scales{};
};

// What SGD, Lion and Muon have in common. For a weight w, its momentum m and its gradient:
//   g = factor x gradient + penalty x w
//   u = m_to_update x m + g_to_update x g, or with `takes_sign` the sign of that
//   m = m_to_m x m + g_to_m x g
//   w -= rate x u + shrink x w
struct MomentumStep {
  float penalty = 0;
  float m_to_update = 0;
  float g_to_update = 1;
  float m_to_m = 0;
  float g_to_m = 0;
  float rate = 0;
  float shrink = 0;
  bool takes_sign = false;
  bool uses_factor = true;  // the verdict's, and otherwise 1
};

// Flat tensors of equal length and of any floating-point types. bf16 state is rounded stochastically.
struct MomentumSlice {
  Tensor master{};    // optional
  Tensor momentum{};  // optional
  Tensor gradient{};
  Tensor result{};  // Optional. It gets w, or without master weights u, which is 0 on a skipped step.
  RoundingNoise noise{};
};

// body(Master{}, Moment{}), for the three pairs of types that a slice may have.
template <class Bf16, class Body>
void with_state_types(const AdamSlice& slice, const Body& body) {
  if (slice.master.type == DType::fp32) return body(float{}, float{});
  slice.exp_avg.type == DType::fp32 ? body(Bf16{}, float{}) : body(Bf16{}, Bf16{});
}

enum class AttentionKernel : uint8_t { own, cudnn };

// Where a back end has several kernels for the same work. The CPU heeds only `tf32`.
struct KernelChoices {
  bool tf32 = false;          // matrix multiplications may round their factors to about 11 bits
  bool plain_matmul = false;  // the slow kernel that is the last resort, and cuBLASLt's reference in checks
  AttentionKernel attention = AttentionKernel::own;
};

// What a back end must know of a model to size its workspace.
struct KernelNeeds {
  int64_t longest_row = 0;
  int64_t head_size = 0;
  int64_t heads = 1;
  int64_t tokens = 0;  // of a micro-batch
  DType type = DType::fp32;
  int64_t group = 1;
  AttentionKernel attention = AttentionKernel::own;
};

class Kernels : public LayerKernels {
 public:
  // Scratch memory for the matrix multiplications and the attention that follow.
  virtual void use_workspace(const Tensor& workspace) = 0;

  // For the kernels that follow.
  virtual void choose(const KernelChoices& /*choices*/) {}

  // Dense and of equal size; the two may lie in different spaces.
  virtual void copy(const Tensor& to, const Tensor& from) = 0;
  virtual void set_byte(uint8_t* to, uint8_t value) = 0;

  // From a row of fp32 to one of bf16.
  virtual void round_stochastically(const Tensor& to, const Tensor& from, const RoundingNoise& noise) = 0;

  // Like add_sum, it takes dense fp32 values in the blocks of exact_sum.h.
  virtual void add_squares(ExactSum* total, const Tensor& values) = 0;

  // sum = parts[0] + parts[1] + ... in fp32 and in that order, with `own` standing in for row `own_row`.
  // With `accumulate` they are added to sum one by one. Without, `own` may be sum.
  virtual void sum_parts(const Tensor& sum, const Tensor& parts, const Tensor& own, int64_t own_row,
                         bool accumulate) = 0;

  // Both take a row of bytes for each rank, with its RankTotals and its terms. `sum` becomes one such row for all
  // ranks.
  virtual void add_totals(const Tensor& sum, const Tensor& ranks) = 0;
  virtual void finalize_step(const Tensor& result, const Tensor& ranks, const GradientScaling& scaling) = 0;
  virtual void adamw(const AdamSlice& slice, const AdamStep& step, const GradientVerdict* verdict) = 0;
  virtual void momentum_update(const MomentumSlice& slice, const MomentumStep& step,
                               const GradientVerdict* verdict) = 0;
  // Writes the factor that brings values with that sum of squares to a norm of 1.
  virtual void find_unit_factor(GradientVerdict* verdict, const ExactSum* squares) = 0;
};

}  // namespace shardwise
