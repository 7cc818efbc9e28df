#include "models/layers.h"

namespace shardwise {
namespace {

// A weight that has stayed in NF4 is a row of bytes, and stands for [outputs, inputs].
void multiply_by_weight(Pass& pass, const Tensor& out, const Tensor& in, const Tensor& weight, MatmulOptions product) {
  product.b_in_nf4 = weight.type == DType::byte;
  if (!product.b_in_nf4) return pass.kernels.matmul(out, in, weight, product);
  const auto [rows, columns] =
      product.transpose_b ? std::pair(out.columns, in.columns) : std::pair(in.columns, out.columns);
  pass.kernels.matmul(out, in, nf4_matrix(weight, in.type, rows, columns), product);
}

}  // namespace

void Linear::forward(Pass& pass, const Tensor& out, const Tensor& in, const Tensor& residual,
                     const Dropout& dropout) const {
  const bool drops = dropout.changes_values();
  multiply_by_weight(pass, out, in, pass.weights[first],
                     {.transpose_b = transposed,
                      .bias = has_bias ? pass.weights[first + 1] : Tensor{},
                      .residual = drops ? Tensor{} : residual});
  if (drops) pass.kernels.dropout_add(out, out, residual, dropout);
}

void Linear::backward(Pass& pass, const Tensor& in_gradient, const Tensor& out_gradient, const Tensor& in) const {
  backward_to_weights(pass, out_gradient, in);
  if (in_gradient) backward_to_input(pass, in_gradient, out_gradient);
}

void Linear::backward_to_input(Pass& pass, const Tensor& in_gradient, const Tensor& out_gradient,
                               const Tensor& residual_gradient) const {
  multiply_by_weight(pass, in_gradient, out_gradient, pass.weights[first],
                     {.transpose_b = !transposed, .residual = residual_gradient});
}

void Linear::backward_to_weights(Pass& pass, const Tensor& out_gradient, const Tensor& in) const {
  if (has_bias && pass.gradients[first + 1]) pass.kernels.add_column_sums(pass.gradients[first + 1], out_gradient);
  if (!pass.gradients[first]) return;
  pass.kernels.matmul(pass.gradients[first], transposed ? out_gradient : in, transposed ? in : out_gradient,
                      {.transpose_a = true, .accumulate = pass.accumulates(first)});
}

void LayerNorm::forward(Pass& pass, const Tensor& out, const Tensor& statistics, const Tensor& in) const {
  pass.kernels.layer_norm(out, statistics, in,
                          {pass.weights[first], rms ? Tensor{} : pass.weights[first + 1], /*centred=*/!rms, offset},
                          epsilon);
}

void LayerNorm::backward(Pass& pass, const Tensor& in_gradient, const Tensor& out_gradient, const Tensor& in,
                         const Tensor& statistics, const Tensor& residual_gradient,
                         const NormColumnSums& column_sums) const {
  pass.kernels.layer_norm_backward(
      in_gradient, {pass.gradients[first], rms ? Tensor{} : pass.gradients[first + 1], /*centred=*/!rms, offset},
      out_gradient, in, statistics, pass.weights[first], residual_gradient, column_sums);
}

size_t UnitBuilder::add(Parameter parameter) {
  parameter.name.insert(0, prefix);
  for (Parameter::Part& part : parameter.parts) part.name.insert(0, prefix);
  unit.parameters.push_back(model.add_parameter(std::move(parameter)));
  return unit.parameters.size() - 1;
}

LayerNorm UnitBuilder::norm(const std::string& name, int64_t width, float epsilon, bool rms) {
  const size_t first = add({.name = name + ".weight", .shape = {width}, .mean = 1});
  if (!rms) add({.name = name + ".bias", .shape = {width}});
  return {first, epsilon, rms};
}

Linear UnitBuilder::linear(const std::vector<Parameter::Part>& projections, int64_t inputs, bool has_bias) {
  const auto joined = [&](const char* suffix, std::vector<int64_t> shape, float its_deviation) {
    Parameter whole{.name = projections.at(0).name + suffix, .shape = std::move(shape), .deviation = its_deviation};
    for (const auto& [name, rows] : projections) {
      whole.parts.push_back({name + suffix, rows});
      whole.shape.front() += rows;
    }
    return whole;
  };
  const size_t first = add(joined(".weight", {0, inputs}, deviation));
  if (has_bias) add(joined(".bias", {0}, 0));
  return {first, has_bias, /*transposed=*/true};
}

}  // namespace shardwise
