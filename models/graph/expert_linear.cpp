#include "models/graph/expert_linear.h"

#include <memory>
#include <numeric>

#include "runtime/numerics/nf4.h"

namespace shardwise {
namespace {

using SharedExperts = std::shared_ptr<const ExpertLinear>;

// Enough to keep a GPU busy, and a small part of the experts of a real model.
constexpr int64_t most_dequantized_elements = 32 << 20;

// Each group of experts must start an NF4 block.
int64_t experts_dequantized_at_once(const Projection& projection) {
  const int64_t each = projection.inputs * projection.outputs;
  const int64_t count = std::clamp<int64_t>(most_dequantized_elements / each, 1, divide_up(projection.experts, 2));
  return std::min(projection.experts, round_up(count, Nf4Block::elements / std::gcd(each, Nf4Block::elements)));
}

// For a step that multiplies each row by this many elements of its expert.
Step with_flops(Step step, const ExpertLinear& layer, int64_t elements) {
  step.flops = matmul_flops(layer.rows_per_token * elements);
  step.matmul_rows_per_token =
      static_cast<double>(layer.rows_per_token) / static_cast<double>(layer.projection.experts);
  return step;
}

void multiply_by_experts(const ExpertLinear& layer, const Frame& f, const Tensor& out, const Tensor& in,
                         const Tensor& dequantized, MatmulOptions product) {
  LayerKernels& kernels = f.pass.kernels;
  const Tensor& weight = f.pass.weights[layer.weight];
  if (!dequantized) return kernels.experts().grouped_matmul(out, in, weight, f[layer.offsets], product);
  const Projection& shape = layer.projection;
  product.b_in_nf4 = f.pass.storage.multiplies_nf4 && shape.inputs % nf4_matrix_columns == 0;
  if (product.b_in_nf4) {
    const Tensor all = nf4_matrix(weight, in.type, shape.experts * shape.outputs, shape.inputs);
    return kernels.experts().grouped_matmul(out, in, all, f[layer.offsets], product);
  }
  const int64_t at_once = dequantized.rows / shape.outputs;
  for (int64_t first = 0; first < shape.experts; first += at_once) {
    const int64_t count = std::min(at_once, shape.experts - first);
    const Tensor some = dequantized.row_range(0, count * shape.outputs);
    kernels.dequantize(
        some, weight.column_range(nf4_bytes(first * shape.outputs * shape.inputs), nf4_bytes(some.elements())));
    kernels.experts().grouped_matmul(out, in, some, f[layer.offsets].row_range(first, count + 1), product);
  }
}

// B is the transpose of its regrouped form, if each is seen as a matrix with one side for the experts.
Tensor with_column_for_each_expert(const ExpertLinear& layer, const Tensor& up) {
  return up.reshaped(up.elements() / layer.projection.experts, layer.projection.experts);
}
Tensor with_row_for_each_expert(const ExpertLinear& layer, const Tensor& regrouped) {
  return regrouped.reshaped(layer.projection.experts, regrouped.elements() / layer.projection.experts);
}
void regroup(const ExpertLinear& layer, const Frame& f, const Tensor& regrouped, size_t up) {
  f.pass.kernels.transpose(with_row_for_each_expert(layer, regrouped),
                           with_column_for_each_expert(layer, f.pass.weights[up]), /*accumulate=*/false);
}

// As in a linear layer, the base's product is added to the adapter's, so the small term is not lost in rounding.
void experts_forward(const ExpertLinear& layer, const Frame& f) {
  if (const auto& adapter = layer.adapter) {
    regroup(layer, f, f[adapter->regrouped], adapter->up);
    f.pass.kernels.experts().grouped_matmul(f[layer.y], f[adapter->narrow], f[adapter->regrouped], f[layer.offsets],
                                            {.transpose_b = true});
  }
  multiply_by_experts(layer, f, f[layer.y], f[layer.x], f[layer.dequantized],
                      {.transpose_b = true, .residual = layer.adapter ? f[layer.y] : Tensor{}});
}

// The step for the gradient of a weight that has made a value with gradient `dy` of x.
Step stacked_gradient(const SharedExperts& layer, size_t weight, Value dy, int64_t outputs) {
  const auto call = [=](const Frame& f) {
    f.pass.kernels.experts().grouped_matmul(f.pass.gradients[weight], f[dy], f[layer->x], f[layer->offsets],
                                            {.transpose_a = true, .accumulate = f.pass.accumulates(weight)});
  };
  return with_flops({.reads = {dy, layer->x, layer->offsets}, .call = call}, *layer,
                    outputs * layer->projection.inputs);
}

// Adds the steps for the gradients of A and B, and returns that of `narrow`.
Value adapter_backward(const SharedExperts& layer, const ExpertLinear::Adapter& adapter, Backward& b, Value dy) {
  const Projection& shape = layer->projection;
  const Value narrow_gradient = b.make_like(adapter.narrow);
  const Value regrouped = b.make_like(adapter.regrouped);
  const Value up_gradient = b.make({adapter.rank, DType::fp32, 1, shape.experts * shape.outputs});
  const auto call = [=](const Frame& f) {
    ExpertKernels& kernels = f.pass.kernels.experts();
    kernels.grouped_matmul(f[up_gradient], f[dy], f[adapter.narrow], f[layer->offsets], {.transpose_a = true});
    f.pass.kernels.transpose(with_column_for_each_expert(*layer, f.pass.gradients[adapter.up]),
                             with_row_for_each_expert(*layer, f[up_gradient]), f.pass.accumulates(adapter.up));
    regroup(*layer, f, f[regrouped], adapter.up);
    kernels.grouped_matmul(f[narrow_gradient], f[dy], f[regrouped], f[layer->offsets], {.scale = adapter.scale});
  };
  b.add(with_flops({.reads = {dy, adapter.narrow, layer->offsets},
                    .writes = {narrow_gradient, regrouped, up_gradient},
                    .call = call},
                   *layer, 2 * adapter.rank * shape.outputs));
  b.add(stacked_gradient(layer, adapter.down, narrow_gradient, adapter.rank));
  return narrow_gradient;
}

void experts_backward(const SharedExperts& layer, Backward& b) {
  const Projection& shape = layer->projection;
  const Value dy = b.gradient_of(layer->y);
  if (b.trains(layer->weight)) b.add(stacked_gradient(layer, layer->weight, dy, shape.outputs));
  const Value narrow_gradient = layer->adapter ? adapter_backward(layer, *layer->adapter, b, dy) : Value{};
  if (!b.wants(layer->x)) return;

  const Value dx = b.make_like(layer->x);
  const Value dequantized = layer->dequantized ? b.make_like(layer->dequantized) : Value{};
  const auto call = [=](const Frame& f) {
    if (const auto& adapter = layer->adapter)
      f.pass.kernels.experts().grouped_matmul(f[dx], f[narrow_gradient], f.pass.weights[adapter->down],
                                              f[layer->offsets], {});
    multiply_by_experts(*layer, f, f[dx], f[dy], f[dequantized], {.residual = layer->adapter ? f[dx] : Tensor{}});
  };
  b.add(with_flops({.reads = {dy, narrow_gradient, layer->offsets}, .writes = {dx, dequantized}, .call = call}, *layer,
                   shape.inputs * (shape.outputs + (layer->adapter ? layer->adapter->rank : 0))));
  b.add_gradient(layer->x, dx);
}

}  // namespace

void ExpertLinear::append_to(NodeList& list, std::optional<Recompute> rebuilt_from) const {
  const SharedExperts self = std::make_shared<ExpertLinear>(*this);
  const Step forward{
      .reads = {x, offsets}, .writes = {y, dequantized}, .call = [self](const Frame& f) { experts_forward(*self, f); }};
  Node layer{with_flops(forward, *this, projection.outputs * (projection.inputs + (adapter ? adapter->rank : 0))),
             rebuilt_from,
             [self](Backward& b) { experts_backward(self, b); },
             {weight}};
  if (adapter) {
    const auto narrow = [self, own = *adapter](const Frame& f) {
      f.pass.kernels.experts().grouped_matmul(f[own.narrow], f[self->x], f.pass.weights[own.down], f[self->offsets],
                                              {.transpose_b = true, .scale = own.scale});
    };
    list.nodes.push_back({with_flops({.reads = {x, offsets}, .writes = {adapter->narrow}, .call = narrow}, *this,
                                     adapter->rank * projection.inputs),
                          Recompute::block});
    layer.forward.reads.push_back(adapter->narrow);
    layer.forward.writes.push_back(adapter->regrouped);
    layer.parameters.insert(layer.parameters.end(), {adapter->down, adapter->up});
  }
  list.nodes.push_back(std::move(layer));
}

ExpertLinear ExpertLinear::tuned(UnitTuner& tuner, NodeList& list) const {
  ExpertLinear result = *this;
  if (tuner.parameter(weight).quantized) {
    result.dequantized = list.make(
        {.width = projection.inputs, .fixed_rows = experts_dequantized_at_once(projection) * projection.outputs});
  }
  if (!tuner.tuning.adapted.contains(projection.name)) return result;
  const Lora& lora = tuner.tuning.lora;
  const int64_t all_ranks = projection.experts * lora.rank;
  result.adapter = {
      .down = tuner.add({.name = projection.lora_a(), .shape = {all_ranks, projection.inputs}}),
      .up = tuner.add({.name = projection.lora_b(), .shape = {projection.outputs, all_ranks}}),
      .rank = lora.rank,
      .scale = lora.scale(),
      .narrow = list.make({.width = lora.rank, .rows_per_token = rows_per_token}),
      .regrouped = list.make({.width = lora.rank, .fixed_rows = projection.experts * projection.outputs})};
  return result;
}

}  // namespace shardwise
