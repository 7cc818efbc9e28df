// Layers that models are made of, each with its forward beside its backward.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>
#include <vector>

#include "runtime/model.h"

namespace shardwise {

// A layer's weight is the unit's parameter number `first`, and its bias, if it has one, the one after.
// Backward passes over gradients that are absent.

// out = in weight + bias, with the weight stored [in, out], or `transposed` as PyTorch stores it.
struct Linear {
  size_t first = 0;
  bool has_bias = true;
  bool transposed = false;

  // With a `residual`: out = residual + dropout(in weight + bias).
  void forward(Pass& pass, const Tensor& out, const Tensor& in, const Tensor& residual = {},
               const Dropout& dropout = {}) const;
  void backward(Pass& pass, const Tensor& in_gradient, const Tensor& out_gradient, const Tensor& in) const;
  // Its two halves, for an input that is rebuilt between them. in_gradient also gets the optional `residual_gradient`.
  void backward_to_input(Pass& pass, const Tensor& in_gradient, const Tensor& out_gradient,
                         const Tensor& residual_gradient = {}) const;
  void backward_to_weights(Pass& pass, const Tensor& out_gradient, const Tensor& in) const;
};

struct LayerNorm {
  size_t first = 0;
  float epsilon = 0;
  bool rms = false;  // RMSNorm: it does not subtract the mean, and has no bias
  float offset = 0;  // it multiplies by weight + offset

  void forward(Pass& pass, const Tensor& out, const Tensor& statistics, const Tensor& in) const;
  // in_gradient also gets the optional `residual_gradient`.
  void backward(Pass& pass, const Tensor& in_gradient, const Tensor& out_gradient, const Tensor& in,
                const Tensor& statistics, const Tensor& residual_gradient,
                const NormColumnSums& column_sums = {}) const;
};

// Adds a unit's parameters to a model, under PyTorch's names and layouts, and returns the layers that use them.
struct UnitBuilder {
  // Returns its number within the unit. Its name gets the prefix.
  size_t add(Parameter parameter);
  LayerNorm norm(const std::string& name, int64_t width, float epsilon, bool rms = false);
  // Several projections of the same input are one matrix multiplication. Each has a name and a number of outputs.
  Linear linear(const std::vector<Parameter::Part>& projections, int64_t inputs, bool has_bias = true);

  Model& model;
  Unit::Traits unit{};
  std::string prefix{};
  float deviation = 0.02F;  // of a fresh projection
};

// What a language head does to its logits before the softmax.
struct LogitOptions {
  float scale = 1;
  float cap = 0;  // soft-capping: a logit x becomes cap * tanh(x / cap). 0 is none
};

// A language model's last unit: a norm, logits, and the loss against the input "targets". Its last parameter is the
// output table [vocabulary, width]. Given an output, it writes the last token's logits there instead, in fp32.
std::unique_ptr<Unit> make_language_head(Unit::Traits traits, const LayerNorm& norm, int64_t width, int64_t vocabulary,
                                         const LogitOptions& logits = {});

}  // namespace shardwise
