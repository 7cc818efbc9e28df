// The operations that layers are made of, on the CPU or a GPU. Outputs come first.
// Activations and weights have the model's type; statistics and the gradients of weights are fp32.
// No result depends on the number of threads.
//
// Some kernels take optional `column_sums`, an fp32 row to which they add the sums down the columns of their first
// result. That gives a bias its gradient without a pass of its own over the tensor.
#pragma once

#include <algorithm>
#include <cstdint>
#include <span>

#include "runtime/delta_net_kernels.h"
#include "runtime/expert_kernels.h"
#include "runtime/sample_loss.h"
#include "runtime/tensor.h"

namespace shardwise {

struct ExactSum;

constexpr int32_t no_target = -100;

struct MatmulOptions {
  bool transpose_a = false;
  bool transpose_b = false;
  bool accumulate = false;  // add to the output, which must then be fp32
  Tensor bias{};            // optional, [1, columns]
  Tensor residual{};        // optional, in place of `accumulate`: of the output's type and stride, or the output itself
  float scale = 1;          // of a product to which nothing is added
  bool b_in_nf4 = false;    // Only with Storage::multiplies_nf4: b is from nf4_matrix().
};

// NF4 blocks in the place of the dense matrix that they stand for. Its columns are a multiple of `nf4_matrix_columns`.
constexpr int64_t nf4_matrix_columns = 16;
inline Tensor nf4_matrix(const Tensor& blocks, DType type, int64_t rows, int64_t columns) {
  return Tensor::dense(blocks.data, type, rows, columns);
}

struct Norm {
  Tensor weight{};
  Tensor bias{};         // optional, and only for a LayerNorm
  bool centred = false;  // true for LayerNorm, which subtracts the mean, and false for RMSNorm
  float offset = 0;      // it multiplies by weight + offset, as Gemma does with 1
};

// The optional column sums of a norm's backward pass: those of its result, and those of the residual's gradient.
struct NormColumnSums {
  Tensor of_in_gradient{};
  Tensor of_residual_gradient{};
};

enum class Activation : uint8_t { gelu_tanh, gelu_erf, relu, silu, tanh, sigmoid };

// The two inputs of a gate, or their gradients. One tensor holds them side by side, as a | b.
struct GatePair {
  GatePair(const Tensor& both)  // converts
      : a(both.column_range(0, both.columns / 2)), b(both.column_range(both.columns / 2, both.columns / 2)) {}
  GatePair(const Tensor& activated, const Tensor& passed) : a(activated), b(passed) {}

  Tensor a;
  Tensor b;
};

// Rotary position embedding (RoPE). With n frequencies, elements j and j + n of each head are rotated by the angle
// position x frequencies[j], which is computed in fp32.
struct Rope {
  static constexpr int64_t most_frequencies = 256;

  Tensor positions{};                    // [tokens, 1] int32
  std::span<const float> frequencies{};  // on the host
  float scale = 1;                       // of the rotated elements
  int64_t head_size = 0;                 // if it is more than 2n. The rest of each head is then not written

  int64_t head_stride() const { return head_size > 0 ? head_size : 2 * std::ssize(frequencies); }
};

// The mask follows from the keys and the site, so each place in a model that drops needs a site of its own.
struct Dropout {
  float probability = 0;
  uint32_t site = 0;
  Tensor keys{};    // [tokens, 1] uint64
  float scale = 1;  // a further factor, for dropout_add() alone

  bool changes_values() const { return probability > 0 || scale != 1; }
};

// Which matrix of a multiplication goes through a dropout. It must be stored with a row for each token.
enum class Dropped : uint8_t { a, b, product };

// Which rows of a matrix add up to each row of a result: for row r, the members from offsets[r] up to offsets[r + 1].
// Each tensor has one column, and may be absent.
struct RowSums {
  Tensor offsets{};  // int32. Without them, row r has the member r alone
  Tensor members{};  // int32: rows of the matrix. Without them, member m is row m
  Tensor factors{};  // fp32, by row of the matrix
};

// Self-attention within each row of a micro-batch.
struct Attention {
  std::span<const int32_t> row_offsets{};  // on the host; row r is tokens [r] to [r + 1]
  int64_t heads = 1;
  float scale = 1;
  Dropout dropout{};
  int64_t group = 1;   // for GQA: adjacent query heads that share a key and a value head
  int64_t window = 0;  // a query sees this many keys, its own included; 0: all before it
  bool causal = true;  // If false, a token also sees later tokens, and there is no window.
  // Optional, [rows, 1] int32: each row's number of leading tokens whose output nobody reads, and whose output's
  // gradient is zero. A kernel may leave their output and logsumexp unwritten, but never that of a row's last token.
  Tensor unread{};

  int64_t key_heads() const { return heads / group; }
  int64_t head_size(const Tensor& qkv) const { return qkv.columns / (heads + 2 * key_heads()); }
  int64_t reach() const { return window > 0 ? std::min<int64_t>(window, 1 << 30) : 1 << 30; }
  int64_t end_key(int64_t query, int64_t length) const { return causal ? std::min(query + 1, length) : length; }
  int64_t first_key(int64_t query) const { return std::max<int64_t>(0, query - reach() + 1); }
};

class LayerKernels {
 public:
  virtual ~LayerKernels() = default;

  // For operations of your own. On a GPU, the cudaStream_t to launch them on. On the CPU it is null: tensors are
  // plain memory, and each call here has finished when it returns.
  virtual void* gpu_stream() const { return nullptr; }

  virtual void zero(const Tensor& tensor) = 0;
  virtual void convert(const Tensor& to, const Tensor& from) = 0;
  // Within one type. Only fp32 can `accumulate`.
  virtual void transpose(const Tensor& to, const Tensor& from, bool accumulate) = 0;
  // `blocks` are the Nf4Blocks of all of `out`, which is dense.
  virtual void dequantize(const Tensor& out, const Tensor& blocks) = 0;

  // out = a b + bias + residual, summed in fp32.
  virtual void matmul(const Tensor& out, const Tensor& a, const Tensor& b, const MatmulOptions& product) = 0;
  // matmul() with a dropout on one factor, or on the product before the residual is added. Where the other matrices are
  // as narrow as LoRA's, a GPU needs no further pass for it. Otherwise a dropped factor goes through `spare`, which
  // has its shape. A dropped product takes no bias and no `accumulate`, and its residual is not the output.
  virtual void matmul_with_dropout(const Tensor& out, const Tensor& a, const Tensor& b, const MatmulOptions& product,
                                   Dropped dropped, const Dropout& dropout, const Tensor& spare) {
    if (!dropout.changes_values()) return matmul(out, a, b, product);
    if (dropped == Dropped::product) {
      matmul(out, a, b,
             {.transpose_a = product.transpose_a, .transpose_b = product.transpose_b, .scale = product.scale});
      return dropout_add(out, out, product.residual, dropout);
    }
    dropout_add(spare, dropped == Dropped::a ? a : b, {}, dropout);
    matmul(out, dropped == Dropped::a ? spare : a, dropped == Dropped::b ? spare : b, product);
  }
  virtual void add_column_sums(const Tensor& sums, const Tensor& matrix) = 0;

  // out[t] = table[ids[t]], or += with `accumulate`.
  virtual void embed(const Tensor& out, const Tensor& table, const Tensor& ids, bool accumulate) = 0;
  // Tokens whose id is `skipped` add nothing.
  virtual void embed_backward(const Tensor& table_gradient, const Tensor& ids, const Tensor& out_gradient,
                              int32_t skipped = -1) = 0;

  // It adds in fp32, in the members' order. A row without members gets zeros. Without offsets and members, `out` may be
  // `in`.
  virtual void sum_rows(const Tensor& out, const Tensor& in, const RowSums& sums) = 0;

  // statistics: [tokens, 2], the mean and the reciprocal deviation.
  virtual void layer_norm(const Tensor& out, const Tensor& statistics, const Tensor& in, const Norm& norm,
                          float epsilon) = 0;
  // Adds to `gradients`, which also say what kind of norm it is. in_gradient also gets the optional
  // `residual_gradient`, and may be that or out_gradient. Any of the three results may be left out.
  virtual void layer_norm_backward(const Tensor& in_gradient, const Norm& gradients, const Tensor& out_gradient,
                                   const Tensor& in, const Tensor& statistics, const Tensor& weight,
                                   const Tensor& residual_gradient, const NormColumnSums& column_sums = {}) = 0;

  virtual void activate(const Tensor& out, const Tensor& in, Activation activation) = 0;
  // In place: gradient *= f'(in). The optional `out` gets activate()'s result on the way, to the bit.
  virtual void activate_backward(const Tensor& gradient, const Tensor& in, Activation activation,
                                 const Tensor& out = {}, const Tensor& column_sums = {}) = 0;

  // out = f(a) * b, which with SiLU is SwiGLU.
  virtual void gate(const Tensor& out, const GatePair& in, Activation activation) = 0;
  // The optional `out` gets gate()'s result, recomputed in the same pass.
  virtual void gate_backward(const GatePair& in_gradient, const Tensor& out_gradient, const GatePair& in,
                             Activation activation, const Tensor& out = {}, const Tensor& column_sums = {}) = 0;

  // Applies RoPE to whole heads; out may be in. Backward rotates the other way.
  virtual void rotate(const Tensor& out, const Tensor& in, const Rope& rope, bool backward) = 0;

  // out = dropout(in) + residual. The residual is optional, and out may be in. It is its own backward.
  virtual void dropout_add(const Tensor& out, const Tensor& in, const Tensor& residual, const Dropout& dropout,
                           const Tensor& column_sums = {}) = 0;

  // Two special cases of that kernel, which drop nothing. `out` may be `in`.
  void add(const Tensor& out, const Tensor& in, const Tensor& other) { dropout_add(out, in, other, {}); }
  void scale(const Tensor& out, const Tensor& in, float factor) { dropout_add(out, in, {}, {.scale = factor}); }

  // qkv: [tokens, (heads + 2 * key heads) * head size], as q | k | v. logsumexp: [tokens, heads].
  virtual void attend(const Tensor& out, const Tensor& logsumexp, const Tensor& qkv, const Attention& attention) = 0;
  virtual void attend_backward(const Tensor& qkv_gradient, const Tensor& out_gradient, const Tensor& out,
                               const Tensor& logsumexp, const Tensor& qkv, const Attention& attention,
                               const Tensor& column_sums = {}) = 0;

  // Overwrites the fp32 logits. losses: [tokens, 1] fp32, each token's negative log-probability of its target.
  // The optional gradient is that of the sum of weight x token_weights x losses, where `token_weights` is an optional
  // [tokens, 1] in fp32. It may be the logits' own memory, as logits.narrowed(type). Tokens with no_target get zeros.
  virtual void cross_entropy(const Tensor& losses, const Tensor& gradient, const Tensor& logits, const Tensor& targets,
                             float weight, const Tensor& token_weights = {}) = 0;

  virtual void score_samples(const SampleScores& tensors, const SampleLoss& loss) = 0;

  // Adds up dense fp32 values.
  virtual void add_sum(ExactSum* total, const Tensor& values) = 0;

  virtual ExpertKernels& experts() = 0;
  virtual DeltaNetKernels& delta_net() = 0;
};

}  // namespace shardwise
