// The host's side of the .cu files: each function launches its kernels and returns. runtime/kernels.h has their
// meaning. None adds floating-point numbers with atomics, so every result repeats itself.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

#include "runtime/kernels.h"

namespace shardwise::cuda {

constexpr int64_t partial_sum_bytes = 512 << 10;

// A stream, and memory that its kernels use from one launch to the next.
struct Queue {
  // Takes a tensor from the start of the scratch memory, which then has only the rest.
  Tensor take(DType type, int64_t rows, int64_t columns) {
    const Tensor taken = Carver(scratch).take(type, rows, columns);
    const int64_t used = std::min(scratch.columns, round_up(taken.bytes(), alignment_bytes));
    scratch = scratch.column_range(used, scratch.columns - used);
    return taken;
  }

  cudaStream_t stream = nullptr;
  Tensor scratch{};
  std::byte* partial_sums = nullptr;
  int architecture = 0;       // from kernel_architecture()
  int most_shared_bytes = 0;  // that a block may have on this GPU
  int multiprocessors = 0;
};

// Whether every row starts at a multiple of 16 bytes, as 128-bit loads need.
inline bool has_aligned_rows(const Tensor& tensor) {
  return (reinterpret_cast<uintptr_t>(tensor.data) | (tensor.stride * size_of(tensor.type))) % 16 == 0;
}

// copy.cu
void fill(const Queue& queue, const Tensor& tensor, uint8_t byte);
void convert(const Queue& queue, const Tensor& to, const Tensor& from);
void transpose(const Queue& queue, const Tensor& to, const Tensor& from, bool accumulate);
// Each row of out = bias, or += with `accumulate`.
void spread_bias(const Queue& queue, const Tensor& out, const Tensor& bias, bool accumulate);
// Writes numbers that the host has now, by way of kernel arguments, so that the host need not keep them.
void write_numbers(const Queue& queue, int32_t* to, std::span<const int32_t> numbers);
// The same into the start of the scratch memory, which then has only the rest.
const int32_t* take_numbers(Queue& queue, std::span<const int32_t> numbers);
void embed(const Queue& queue, const Tensor& out, const Tensor& table, const Tensor& ids, bool accumulate);
void embed_backward(const Queue& queue, const Tensor& table_gradient, const Tensor& ids, const Tensor& out_gradient,
                    int32_t skipped);

// plain_matmul.cu, for any shape, stride and alignment. It takes no bias, and can accumulate in any type.
// A strided batch of multiplications of one shape. Each tensor's next matrix starts this many elements further on.
struct Batches {
  int64_t count = 1;
  int64_t out = 0;
  int64_t a = 0;
  int64_t b = 0;
};
void plain_matmul(const Queue& queue, const Tensor& out, const Tensor& a, const Tensor& b, const MatmulOptions& product,
                  const Batches& batches);

// lora.cu. It is matmul_with_dropout() in one pass, for 16-bit factors with whole, aligned packs, of which the narrow
// side has up to 64 columns. For anything else it launches nothing, and returns false.
bool try_narrow_matmul(const Queue& queue, const Tensor& out, const Tensor& a, const Tensor& b,
                       const MatmulOptions& product, Dropped dropped, const Dropout& dropout);

// nf4.cu
void dequantize(const Queue& queue, const Tensor& out, const Tensor& blocks);

// layer_norm.cu
void layer_norm(const Queue& queue, const Tensor& out, const Tensor& statistics, const Tensor& in, const Norm& norm,
                float epsilon);
// The arguments of layer_norm_backward().
struct NormGradients {
  Tensor in_gradient;
  Norm gradients;
  Tensor out_gradient, in, statistics, weight, residual_gradient;
  NormColumnSums column_sums;
};
void layer_norm_backward(const Queue& queue, const NormGradients& t);

// activation.cu
void activate(const Queue& queue, const Tensor& out, const Tensor& in, Activation activation);
void activate_backward(const Queue& queue, const Tensor& gradient, const Tensor& in, Activation activation,
                       const Tensor& out, const Tensor& column_sums);
void gate(const Queue& queue, const Tensor& out, const GatePair& in, Activation activation);
void gate_backward(const Queue& queue, const GatePair& in_gradient, const Tensor& out_gradient, const GatePair& in,
                   Activation activation, const Tensor& out, const Tensor& column_sums);
void dropout_add(const Queue& queue, const Tensor& out, const Tensor& in, const Tensor& residual,
                 const Dropout& dropout, const Tensor& column_sums);

// rope.cu
void rotate(const Queue& queue, const Tensor& out, const Tensor& in, const Rope& rope, bool backward);

// cross_entropy.cu
void cross_entropy(const Queue& queue, const Tensor& losses, const Tensor& gradient, const Tensor& logits,
                   const Tensor& targets, float weight, const Tensor& token_weights);

// momentum.cu
void momentum_update(const Queue& queue, const MomentumSlice& slice, const MomentumStep& step,
                     const GradientVerdict* verdict);
void find_unit_factor(const Queue& queue, GradientVerdict* verdict, const ExactSum* squares);

// samples.cu
void sum_rows(const Queue& queue, const Tensor& out, const Tensor& in, const RowSums& sums);
void score_samples(const Queue& queue, const SampleScores& tensors, const SampleLoss& loss);

// sums.cu
void add_column_sums(const Queue& queue, const Tensor& sums, const Tensor& matrix);
// Adds the sum of some rows of fp32 partial sums to `sums`.
struct PartialSums {
  float* sums = nullptr;
  Tensor rows{};
};
// Up to this many of one shape, in one launch. Those without `sums` are passed over.
constexpr int most_partial_sums = 4;
void add_partial_sums(const Queue& queue, std::span<const PartialSums> all);
void add_powers(const Queue& queue, ExactSum* total, const Tensor& values, bool squared);
void sum_parts(const Queue& queue, const Tensor& sum, const Tensor& parts, const Tensor& own, int64_t own_row,
               bool accumulate);

// adamw.cu
void add_totals(const Queue& queue, const Tensor& sum, const Tensor& ranks);
void finalize_step(const Queue& queue, const Tensor& result, const Tensor& ranks, const GradientScaling& scaling);
void round_stochastically(const Queue& queue, const Tensor& to, const Tensor& from, const RoundingNoise& noise);
void adamw(const Queue& queue, const AdamSlice& slice, const AdamStep& step, const GradientVerdict* verdict);

// softmax.cu, for the slower attention.
// Consecutive queries of one row against the keys that any of them sees, for every `group`th head from the first.
struct ScoreBlock {
  int64_t first_token = 0;  // of the row; queries and keys count from there
  int64_t first_head = 0;
  int64_t heads = 0;
  int64_t first_query = 0;
  int64_t queries = 0;
  int64_t first_key = 0;
  int64_t end_key = 0;

  int64_t keys() const { return end_key - first_key; }
};
// The first two are written. The first four are [heads * queries, keys], and the others [tokens, all heads].
struct SoftmaxGradient {
  Tensor weights, score_gradients, scores, weight_gradients, logsumexp, row_terms;
};
void softmax(const Queue& queue, const Tensor& weights, const Tensor& logsumexp, const Tensor& scores,
             const ScoreBlock& block, const Attention& attention);
void softmax_backward(const Queue& queue, const SoftmaxGradient& tensors, const ScoreBlock& block,
                      const Attention& attention);
// row_terms[token, head] = out_gradient . out, over the head's columns.
void find_row_terms(const Queue& queue, const Tensor& row_terms, const Tensor& out_gradient, const Tensor& out);

// statistics.cu. `padded` is dense, [rows x heads, length], and `logsumexp` is [tokens, heads]. Row r has the tokens
// from starts[r] up to starts[r + 1], which is device memory.
void move_statistics(const Queue& queue, const Tensor& padded, const Tensor& logsumexp, const int32_t* starts,
                     bool to_cudnn);

// routing.cu and grouped_matmul.cu
class CudaExpertKernels final : public ExpertKernels {
 public:
  explicit CudaExpertKernels(const Queue& queue) : queue_(queue) {}

  void route(const Routes& routes, const Tensor& logits) override;
  void route_backward(const Tensor& logit_gradient, const Tensor& share_gradient, const Routes& routes,
                      const BalanceGradient& balance) override;
  void tally(const RouteTally& tally, const Routes& routes) override;
  void sort(const SortedRoutes& sorted, const Routes& routes) override;
  void grouped_matmul(const Tensor& out, const Tensor& a, const Tensor& b, const Tensor& offsets,
                      const MatmulOptions& product) override;
  void combine(const Tensor& out, const Tensor& rows, const Tensor& places, const Tensor& residual) override;
  void scale_rows(const Tensor& out, const Tensor& in, const Tensor& factors) override;
  void scale_rows_backward(const Tensor& in_gradient, const Tensor& factor_gradient, const Tensor& out_gradient,
                           const Tensor& in, const Tensor& factors) override;

 private:
  const Queue& queue_;
};

// delta_net.cu
class CudaDeltaNetKernels final : public DeltaNetKernels {
 public:
  explicit CudaDeltaNetKernels(const Queue& queue) : queue_(queue) {}

  void convolve(const Tensor& out, const Tensor& in, const Tensor& taps, const Tensor& positions,
                bool backward) override;
  void tap_gradient(const Tensor& gradient, const Tensor& out_gradient, const Tensor& in,
                    const Tensor& positions) override;
  void delta_rule(const Tensor& out, const DeltaRule& rule, const Tensor& carried) override;
  void delta_rule_backward(const DeltaGradients& gradients, const Tensor& out_gradient, const DeltaRule& rule) override;

 private:
  const Queue& queue_;
};

// flash/, for what flash_limits.h allows, on rows that start at multiples of 16 bytes.
// The architecture that this GPU's kernels were compiled for: 80 for sm_80. Throws if the build has none for it.
int kernel_architecture();
void flash_forward(const Queue& queue, const Tensor& out, const Tensor& logsumexp, const Tensor& qkv,
                   const Attention& attention);
// The arguments of attend_backward(). `terms` is scratch memory, of query_term_bytes for each token and head.
struct FlashGradients {
  Tensor qkv_gradient, out_gradient, out, logsumexp, qkv, column_sums, terms;
};
// The second reads the terms that the first has written.
void flash_query_gradient(const Queue& queue, const FlashGradients& tensors, const Attention& attention);
void flash_key_gradient(const Queue& queue, const FlashGradients& tensors, const Attention& attention);

}  // namespace shardwise::cuda
