// Turns a Layer into a node of the graph.
#include "models/graph/parts.h"
#include "runtime/error.h"

namespace shardwise {
namespace {

bool has_gradient(const ValueShape& shape) {
  return !shape.type || shape.type == DType::fp32 || shape.type == DType::bf16 || shape.type == DType::fp16;
}

std::vector<Tensor> tensors_in(const Frame& f, const std::vector<Value>& values) {
  std::vector<Tensor> tensors(values.size());
  std::ranges::transform(values, tensors.begin(), [&](Value value) { return f[value]; });
  return tensors;
}

std::vector<Value> joined(std::vector<Value> first, const std::vector<Value>& second) {
  first.insert(first.end(), second.begin(), second.end());
  return first;
}

// A layer with the values and parameters that the graph has given it.
struct BoundLayer {
  Layer::Call call_in(const Frame& f, const std::vector<Value>& its_inputs,
                      const std::vector<Value>& its_scratch) const {
    Layer::Call call{f.pass, tensors_in(f, its_inputs), {}, tensors_in(f, saved), tensors_in(f, its_scratch)};
    for (const size_t slot : parameters) call.weights.push_back(f.pass.weights[slot]);
    return call;
  }

  Step forward_step() const {
    return {.reads = inputs,
            .writes = joined(joined({output}, saved), scratch),
            .call =
                [*this](const Frame& f) {
                  Layer::Call call = call_in(f, inputs, scratch);
                  call.output = f[output];
                  call.state = f.generation_state(output);
                  layer->forward(call);
                },
            .flops = [flops = flops](int64_t /*row_length*/) { return flops; },
            .needs_whole_rows = !is_token_wise};
  }

  void add_backward_step(Backward& b) const {
    const Value dy = b.gradient_of(output);
    std::vector<Value> dx(inputs.size());
    std::ranges::transform(differentiated, dx.begin(), [&](Value x) { return b.wants(x) ? b.make_like(x) : Value{}; });
    std::vector<Value> own_scratch(scratch.size());
    std::ranges::transform(scratch, own_scratch.begin(), [&](Value value) { return b.make_like(value); });
    const std::vector<Value> read_inputs = backward_reads_inputs ? inputs : std::vector<Value>(inputs.size());
    const auto run = [=, *this](const Frame& f) {
      Layer::Call call = call_in(f, read_inputs, own_scratch);
      call.output_gradient = f[dy];
      call.input_gradients = tensors_in(f, dx);
      for (const size_t slot : parameters) {
        const Tensor& gradient = call.weight_gradients.emplace_back(f.pass.gradients[slot]);
        if (gradient && !f.pass.accumulates(slot)) f.pass.kernels.zero(gradient);
      }
      layer->backward(call);
    };
    b.add({.reads = joined(joined({dy}, saved), read_inputs),
           .writes = joined(dx, own_scratch),
           .call = run,
           .flops = [flops = flops](int64_t /*row_length*/) { return 2 * flops; },
           .needs_whole_rows = !is_token_wise});
    for (size_t index = 0; index < inputs.size(); ++index) {
      if (dx[index]) b.add_gradient(inputs[index], dx[index]);
    }
  }

  std::shared_ptr<const Layer> layer;
  std::vector<Value> inputs;
  bool backward_reads_inputs;
  double flops;
  bool is_token_wise;
  std::vector<Value> differentiated{};  // the inputs, with those of integers left absent
  Value output{};
  std::vector<Value> saved{};
  std::vector<Value> scratch{};
  std::vector<size_t> parameters{};
};

}  // namespace

Value UnitGraph::layer(const std::string& name, std::shared_ptr<const Layer> own, const std::vector<Value>& inputs) {
  std::vector<ValueShape> shapes(inputs.size());
  std::ranges::transform(inputs, shapes.begin(), [&](Value value) { return parts_->list.shapes.at(value.index); });
  const Layer::Traits traits = own->traits(shapes);
  const auto make = [&](const ValueShape& shape) {
    expect(shape.width > 0 && shape.rows_per_token > 0, "a layer declares a value without elements");
    return parts_->list.make(shape);
  };

  expect(
      traits.output.fixed_rows == 0 && std::ranges::all_of(traits.saved, std::logical_not{}, &ValueShape::fixed_rows),
      "a layer has a value with fixed rows that is no scratch");
  BoundLayer bound{std::move(own), inputs, traits.backward_reads_inputs, traits.flops_per_token, traits.is_token_wise};
  parts_->takes_prefix_trees &= (traits.is_token_wise && traits.terms.empty()) || traits.is_causal;
  const auto make_private = [&](ValueShape shape) {
    shape.is_expanded = !traits.is_token_wise;
    return make(shape);
  };
  for (size_t index = 0; index < inputs.size(); ++index)
    bound.differentiated.push_back(has_gradient(shapes[index]) ? inputs[index] : Value{});
  bound.output = make(traits.output);
  for (const ValueShape& shape : traits.saved) bound.saved.push_back(make_private(shape));
  for (const ValueShape& shape : traits.scratch) bound.scratch.push_back(make_private(shape));
  for (Parameter parameter : traits.parameters) {
    parameter.name.insert(0, name + ".");
    for (Parameter::Part& part : parameter.parts) part.name.insert(0, name + ".");
    bound.parameters.push_back(parts_->builder.add(std::move(parameter)));
    parts_->backward_reads_weights = true;
  }
  for (const LossTerm& term : traits.terms) parts_->builder.model.add_term(term);

  Node node{bound.forward_step(), traits.recomputed_from, {},
            bound.parameters,     traits.is_token_wise,   !traits.terms.empty()};
  if (has_gradient(traits.output)) node.backward = [bound](Backward& b) { bound.add_backward_step(b); };
  parts_->list.nodes.push_back(std::move(node));
  return bound.output;
}

}  // namespace shardwise
