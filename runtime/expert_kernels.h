// The operations of a mixture of experts (MoE). No token is dropped: each has one row for every expert that it has
// chosen, so all sizes are known in advance. Which rows belong to which expert never leaves the device.
#pragma once

#include <cstdint>
#include <span>

#include "runtime/tensor.h"

namespace shardwise {

struct MatmulOptions;

// What a router has decided for each token.
struct Routes {
  Tensor probabilities{};   // [tokens, experts] fp32
  Tensor choices{};         // [tokens, k] int32: the likeliest experts first, and of equal ones the lower number
  Tensor shares{};          // [tokens, k] fp32: the probabilities of those experts
  bool normalized = false;  // A token's shares are scaled to add up to 1.
};

// The tokens x k choices, sorted by expert and then by token.
struct SortedRoutes {
  Tensor places{};   // [tokens, k] int32: each choice's row in that order
  Tensor tokens{};   // [tokens x k, 1] int32: each row's token
  Tensor shares{};   // [tokens x k, 1] fp32
  Tensor offsets{};  // [experts + 1, 1] int32: expert e has the rows from [e] up to [e + 1]
};

// How evenly each row of a micro-batch uses the experts. A row's results stand at its first token.
struct RouteTally {
  std::span<const int32_t> row_offsets{};  // on the host
  int64_t layer = 0;                       // among the model's `layers` of experts
  int64_t layers = 1;
  // [3, tokens] fp32. The first two figures are multiplied by the row's tokens, and divided by `layers`.
  //   0  the load of the busiest expert, over the mean load
  //   1  the exponential of the loads' entropy, over the number of experts
  //   2  the load-balancing loss of all layers so far, if there are `totals`
  Tensor figures{};
  // Optional, [tokens, 2 x experts] fp32, summed over the layers so far. The first half is the loss's derivative by a
  // token's probability of each expert, which is experts x choices / (layers x tokens)^2. The second has the sums of
  // those probabilities.
  Tensor totals{};
};

// The load-balancing loss, as the backward pass of a router needs it.
struct BalanceGradient {
  Tensor totals{};     // after the last layer. If it is absent, there is no such loss.
  Tensor positions{};  // [tokens, 1] int32
  float weight = 0;    // the gradient of each row's loss
};

class ExpertKernels {
 public:
  static constexpr int64_t most_experts = 1 << 14;

  virtual ~ExpertKernels() = default;

  // A softmax and a top-k. Even logits that are not finite give k different experts.
  virtual void route(const Routes& routes, const Tensor& logits) = 0;
  virtual void route_backward(const Tensor& logit_gradient, const Tensor& share_gradient, const Routes& routes,
                              const BalanceGradient& balance) = 0;
  virtual void tally(const RouteTally& tally, const Routes& routes) = 0;
  // It reads the choices and the shares.
  virtual void sort(const SortedRoutes& sorted, const Routes& routes) = 0;

  // One matrix multiplication for each group g, which has the rows of `a` from offsets[g] up to offsets[g + 1].
  // Those rows of `out` get the product with the g-th of the matrices that are stacked in `b`. With transpose_a, `b` is
  // cut into rows as `a` is, and the matrices are stacked in `out`. There is no bias.
  virtual void grouped_matmul(const Tensor& out, const Tensor& a, const Tensor& b, const Tensor& offsets,
                              const MatmulOptions& product) = 0;

  // out[t] = the optional residual[t] + the sum of rows[places[t, j]] over j, in fp32 and in that order.
  virtual void combine(const Tensor& out, const Tensor& rows, const Tensor& places, const Tensor& residual) = 0;

  // Multiplies each row by its factor. `factors` and their gradient are [rows, 1] fp32, and in_gradient is optional.
  virtual void scale_rows(const Tensor& out, const Tensor& in, const Tensor& factors) = 0;
  virtual void scale_rows_backward(const Tensor& in_gradient, const Tensor& factor_gradient, const Tensor& out_gradient,
                                   const Tensor& in, const Tensor& factors) = 0;
};

}  // namespace shardwise
