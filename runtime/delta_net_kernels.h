// The operations of Gated DeltaNet, a kind of linear attention. Nothing passes from one row of a micro-batch to the
// next.
#pragma once

#include <cstdint>
#include <span>

#include "runtime/tensor.h"

namespace shardwise {

// Each value head has a state S of [key_size, value_size], which starts as zeros. With q and k scaled to length 1, a
// token does S = exp(g) S, then S += k beta (v - S'k)', and outputs S'q / sqrt(key_size). Its gates are
// beta = sigmoid(b) and g = -exp(A_log) softplus(a + dt_bias). Adjacent value heads share a query and a key head.
struct DeltaShape {
  static constexpr int64_t chunk = 64;  // tokens
  static constexpr int64_t largest_head = 256;

  int64_t key_heads = 1;
  int64_t value_heads = 1;
  int64_t key_size = 0;
  int64_t value_size = 0;

  constexpr int64_t group() const { return value_heads / key_heads; }
  constexpr int64_t key_width() const { return key_heads * key_size; }
  constexpr int64_t value_width() const { return value_heads * value_size; }
};

struct DeltaRule {
  DeltaShape shape{};
  std::span<const int32_t> row_offsets{};  // on the host
  Tensor qkv{};                            // [tokens, 2 x key width + value width]
  Tensor gates{};                          // [tokens, 2 x value heads], as b | a
  Tensor a_log{};                          // [1, value heads]
  Tensor dt_bias{};
  // [tokens / chunk x value heads x key size, value size] fp32. Forward leaves here the state before each chunk that is
  // not the first of its row, and backward reads it.
  Tensor states{};
};

// Any of them may be absent.
struct DeltaGradients {
  // Of q and k, it gets only what the first value head of each group contributes.
  Tensor qkv{};
  Tensor more_qk{};  // [tokens, (group - 1) x 2 x key width]: q | k for each further value head of the groups
  Tensor gates{};
  Tensor terms{};  // [tokens, 2 x value heads] fp32. Its column sums are the gradients of a_log | dt_bias.
};

class DeltaNetKernels {
 public:
  static constexpr int64_t most_taps = 16;

  virtual ~DeltaNetKernels() = default;

  // A causal convolution of each column. `taps` is [size, columns], and its last row multiplies the token itself.
  // `positions` is [tokens, 1] int32. With `backward`, it turns the gradient of the output into that of the input.
  virtual void convolve(const Tensor& out, const Tensor& in, const Tensor& taps, const Tensor& positions,
                        bool backward) = 0;
  // Overwrites the dense fp32 `gradient`.
  virtual void tap_gradient(const Tensor& gradient, const Tensor& out_gradient, const Tensor& in,
                            const Tensor& positions) = 0;

  // While one row of text is generated, `carried` has its states before and after: [value heads x key size, value
  // size] in fp32. Otherwise it is absent.
  virtual void delta_rule(const Tensor& out, const DeltaRule& rule, const Tensor& carried) = 0;
  virtual void delta_rule_backward(const DeltaGradients& gradients, const Tensor& out_gradient,
                                   const DeltaRule& rule) = 0;
};

}  // namespace shardwise
