// Layers that models are made of, each with its forward beside its backward.
#pragma once

#include <cstddef>
#include <cstdint>

#include "runtime/model.h"

namespace shardwise {

// A layer's weight is the unit's parameter number `first`, and its bias the one after.

// out = in weight + bias, with the weight stored [in, out].
struct Linear {
  size_t first = 0;

  void forward(Pass& pass, const Tensor& out, const Tensor& in) const;
  void backward(Pass& pass, const Tensor& in_gradient, const Tensor& out_gradient, const Tensor& in) const;
};

struct LayerNorm {
  size_t first = 0;
  float epsilon = 0;

  void forward(Pass& pass, const Tensor& out, const Tensor& statistics, const Tensor& in) const;
  // in_gradient also gets the optional `residual_gradient`.
  void backward(Pass& pass, const Tensor& in_gradient, const Tensor& out_gradient, const Tensor& in,
                const Tensor& statistics, const Tensor& residual_gradient) const;
};

// The gradient before a dropout: `gradient` itself if nothing was dropped, else `spare`.
Tensor through_dropout(Pass& pass, const Tensor& gradient, const Tensor& spare, const Dropout& dropout);

// Logits and the loss against the input "targets", a chunk of tokens at a time, so that the logits are never whole.
// They stay in fp32: a trained model's lie near 100, where bf16 has steps of a half.
class ChunkedLoss {
 public:
  ChunkedLoss(Storage& storage, int64_t vocabulary);

  // The unit's parameter number `weight` is [vocabulary, width]. In backward, `hidden` becomes its own gradient.
  void run(Pass& pass, const Tensor& hidden, size_t weight) const;

 private:
  Tensor losses_;           // [tokens, 1]
  Tensor logits_;           // [chunk, vocabulary]
  Tensor logit_gradients_;  // likewise, in the model's type
};

}  // namespace shardwise
