#include "models/layers.h"

#include <algorithm>

namespace shardwise {

void Linear::forward(Pass& pass, const Tensor& out, const Tensor& in) const {
  pass.kernels.matmul(out, in, pass.weights[first], {.bias = pass.weights[first + 1]});
}

void Linear::backward(Pass& pass, const Tensor& in_gradient, const Tensor& out_gradient, const Tensor& in) const {
  pass.kernels.add_column_sums(pass.gradients[first + 1], out_gradient);
  pass.kernels.matmul(pass.gradients[first], in, out_gradient, {.transpose_a = true, .accumulate = true});
  pass.kernels.matmul(in_gradient, out_gradient, pass.weights[first], {.transpose_b = true});
}

void LayerNorm::forward(Pass& pass, const Tensor& out, const Tensor& statistics, const Tensor& in) const {
  pass.kernels.layer_norm(out, statistics, in, {pass.weights[first], pass.weights[first + 1]}, epsilon);
}

void LayerNorm::backward(Pass& pass, const Tensor& in_gradient, const Tensor& out_gradient, const Tensor& in,
                         const Tensor& statistics, const Tensor& residual_gradient) const {
  pass.kernels.layer_norm_backward(in_gradient, {pass.gradients[first], pass.gradients[first + 1]}, out_gradient, in,
                                   statistics, pass.weights[first], residual_gradient);
}

Tensor through_dropout(Pass& pass, const Tensor& gradient, const Tensor& spare, const Dropout& dropout) {
  if (dropout.probability == 0) return gradient;
  pass.kernels.dropout_add(spare, gradient, {}, dropout);
  return spare;
}

ChunkedLoss::ChunkedLoss(Storage& storage, int64_t vocabulary) {
  // Each chunk goes through the whole weight and its gradient, so a short one would be bound by memory.
  const int64_t chunk = std::min(storage.tokens, std::clamp<int64_t>(round_up(storage.tokens / 4, 256), 256, 4096));
  const auto aligned_rows = [&](DType type) {
    return storage.scratch.take(type, chunk, round_up(vocabulary, 64)).column_range(0, vocabulary);
  };
  losses_ = storage.scratch.take(DType::fp32, storage.tokens, 1);
  logits_ = aligned_rows(DType::fp32);
  if (storage.phase == Phase::backward)
    logit_gradients_ = storage.type == DType::fp32 ? logits_ : aligned_rows(storage.type);
}

void ChunkedLoss::run(Pass& pass, const Tensor& hidden, size_t weight) const {
  Kernels& kernels = pass.kernels;
  const Tensor& targets = pass.batch.inputs["targets"];
  for (int64_t first = 0; first < hidden.rows; first += logits_.rows) {
    const int64_t count = std::min(logits_.rows, hidden.rows - first);
    const Tensor states = hidden.row_range(first, count);
    const Tensor logits = logits_.row_range(0, count);
    const Tensor gradients = logit_gradients_.row_range(0, count);
    kernels.matmul(logits, states, pass.weights[weight], {.transpose_b = true});
    kernels.cross_entropy(losses_.row_range(first, count), gradients, logits, targets.row_range(first, count),
                          pass.loss_weight);
    if (!gradients) continue;
    kernels.matmul(pass.gradients[weight], gradients, states, {.transpose_a = true, .accumulate = true});
    kernels.matmul(states, gradients, pass.weights[weight], {});
  }
  kernels.add_sum(pass.loss, losses_);
}

}  // namespace shardwise
