// The kinds of layer, but for attention, RoPE and the linear layer. Each states its forward step, the recompute level
// from which that is run again, its backward steps and its FLOPs.
#include "models/unit_graph.h"

#include <algorithm>
#include <array>
#include <numeric>

#include "models/graph/graph_unit.h"
#include "models/graph/parts.h"
#include "runtime/error.h"
#include "runtime/numerics/elements.h"

namespace shardwise {
namespace {

Tensor ids_of(const EmbeddingTable& table, const Pass& pass) {
  return table.ids.empty() ? pass.batch.positions : pass.batch.inputs[table.ids];
}

float rounded_to(DType type, float value) {
  std::array<float, 1> values{value};
  std::array<std::byte, sizeof(float)> bytes{};
  narrow(bytes.data(), type, values);
  widen(values, bytes.data(), type);
  return values.front();
}

}  // namespace

LayerNorm declare_norm(UnitBuilder& builder, const std::string& name, int64_t width, const NormOptions& options) {
  LayerNorm norm = builder.norm(name, width, options.epsilon, options.rms);
  norm.offset = options.offset;
  builder.model.parameters[builder.unit.parameters[norm.first]].mean -= options.offset;
  return norm;
}

UnitGraph::UnitGraph(Model& model, Unit::Traits traits, std::string prefix, float deviation)
    : parts_(std::make_unique<Parts>(Parts{{model, std::move(traits), std::move(prefix), deviation}})) {}

UnitGraph::~UnitGraph() = default;

int64_t UnitGraph::Parts::width_of(Value value) const {
  const ValueShape& shape = list.shapes.at(value.index);
  expect(!shape.type && shape.rows_per_token == 1,
         "a built-in layer, or the end of a unit, gets a value that has a type of its own or several rows for a token");
  return shape.width;
}

std::vector<size_t> UnitGraph::Parts::parameters_since(size_t first) const {
  std::vector<size_t> numbers(builder.unit.parameters.size() - first);
  std::iota(numbers.begin(), numbers.end(), first);
  return numbers;
}

Value UnitGraph::input() {
  expect(!parts_->builder.model.units.empty(), "a model's first unit has no input");
  if (!parts_->list.input) parts_->list.input = parts_->make(parts_->builder.model.units.back()->traits().output_width);
  return parts_->list.input;
}

Value UnitGraph::data(const std::string& name) {
  const std::vector<Input>& inputs = parts_->builder.model.inputs;
  const auto input = std::ranges::find(inputs, name, &Input::name);
  expect(input != inputs.end(), "a graph reads an input that the model does not declare");
  parts_->takes_prefix_trees = false;
  const Value y = parts_->make(input->columns);
  const auto forward = [=](const Frame& f) { f.pass.kernels.convert(f[y], f.pass.batch.inputs[name]); };
  // The input outlasts backward, so there is no need to keep a copy.
  parts_->list.nodes.push_back(
      {.forward = {.writes = {y}, .call = forward}, .rebuilt_from = Recompute::none, .tileable = false});
  return y;
}

Value UnitGraph::embedding(const std::vector<EmbeddingTable>& tables, int64_t width) {
  const size_t first = parts_->builder.unit.parameters.size();
  for (const EmbeddingTable& table : tables) {
    parts_->takes_prefix_trees &= table.ids.empty() || table.ids == "input_ids";
    parts_->builder.add({.name = table.name + ".weight",
                         .shape = {table.rows, width},
                         .deviation = parts_->builder.deviation,
                         .zero_row = table.padding_id,
                         .is_table = true});
  }
  parts_->has_embedding = true;
  const Value y = parts_->make(width);
  const auto forward = [=](const Frame& f) {
    for (size_t index = 0; index < tables.size(); ++index)
      f.pass.kernels.embed(f[y], f.pass.weights[first + index], ids_of(tables[index], f.pass),
                           /*accumulate=*/index > 0);
  };
  const auto backward = [=](Backward& b) {
    const Value dy = b.gradient_of(y);
    b.add({.reads = {dy}, .call = [=](const Frame& f) {
             for (size_t index = 0; index < tables.size(); ++index) {
               if (!f.pass.gradients[first + index]) continue;
               f.pass.kernels.embed_backward(f.pass.gradients[first + index], ids_of(tables[index], f.pass), f[dy],
                                             tables[index].padding_id);
             }
           }});
  };
  parts_->list.nodes.push_back({{.writes = {y}, .call = forward},
                                Recompute::block,
                                backward,
                                parts_->parameters_since(first),
                                /*tileable=*/false});
  return y;
}

Value UnitGraph::norm(Value x, const std::string& name, const NormOptions& options) {
  const LayerNorm layer = declare_norm(parts_->builder, name, parts_->width_of(x), options);
  parts_->backward_reads_weights = true;
  const Value y = parts_->make(parts_->width_of(x));
  const Value statistics = parts_->make(2, /*fp32=*/true);
  const auto forward = [=](const Frame& f) { layer.forward(f.pass, f[y], f[statistics], f[x]); };
  const auto backward = [=](Backward& b) {
    const Value dy = b.gradient_of(y);
    const Value earlier = b.gradient_of(x);
    const Value dx = b.wants(x) ? b.make_like(x) : Value{};
    const ColumnSums of_dx;
    const ColumnSums of_earlier = b.offer_for_reading(earlier);
    const auto call = [=](const Frame& f) {
      layer.backward(f.pass, f[dx], f[dy], f[x], f[statistics], f[earlier], {of_dx.in(f), of_earlier.in(f)});
    };
    b.add({.reads = {x, statistics}, .writes = {dx}, .reusable = {dy, earlier}, .call = call}, of_dx);
    b.replace_gradient(x, dx);
  };
  parts_->list.nodes.push_back({{.reads = {x}, .writes = {y, statistics}, .call = forward},
                                Recompute::norms,
                                backward,
                                parts_->parameters_since(layer.first)});
  return y;
}

Value UnitGraph::linear(Value x, const std::vector<Parameter::Part>& projections, const LinearOptions& options) {
  const int64_t inputs = parts_->width_of(x);
  int64_t outputs = 0;
  for (const Parameter::Part& projection : projections) outputs += projection.rows;
  expect(!options.add || parts_->width_of(options.add) == outputs, "a linear layer adds a value of another width");
  expect(!options.conv1d || projections.size() == 1, "Conv1D weights cannot be joined");

  Linear layer{.first = parts_->builder.unit.parameters.size(), .has_bias = options.bias};
  if (options.conv1d) {
    parts_->builder.add({.name = projections.front().name + ".weight", .shape = {inputs, outputs}});
    if (options.bias) parts_->builder.add({.name = projections.front().name + ".bias", .shape = {outputs}});
  } else {
    layer = parts_->builder.linear(projections, inputs, options.bias);
  }
  parts_->builder.model.parameters[parts_->builder.unit.parameters[layer.first]].deviation =
      options.deviation.value_or(parts_->builder.deviation);
  parts_->backward_reads_weights = true;
  parts_->note_dropout(options.dropout);

  LinearLayer linear{.x = x,
                     .y = parts_->make(outputs),
                     .added = options.add,
                     .dropout = options.dropout,
                     .scale = options.scale,
                     .follows_activation = std::ranges::count(parts_->activated, x) > 0,
                     .inputs = inputs,
                     .outputs = outputs,
                     .pieces = {{layer, {0, outputs}}}};
  for (const auto& [name, rows] : projections)
    linear.projections.push_back({parts_->builder.prefix + name, inputs, rows, options.conv1d});
  // A sum with the residual stream is narrow, and kept up to the last level.
  linear.append_to(parts_->list, options.add ? Recompute::block : Recompute::products);
  if (options.is_linear_module) parts_->offer_for_tuning(linear, linear.projections);
  return linear.y;
}

Value UnitGraph::activation(Value x, Activation function) {
  const Value y = parts_->activated.emplace_back(parts_->make(parts_->width_of(x)));
  const auto forward = [=](const Frame& f) { f.pass.kernels.activate(f[y], f[x], function); };
  const auto backward = [=](Backward& b) {
    const Value gradient = b.own_gradient_of(y);
    const Value rebuilt = b.may_rebuild_late(y, Recompute::activation) ? y : Value{};
    const ColumnSums sums;
    const auto call = [=](const Frame& f) {
      f.pass.kernels.activate_backward(f[gradient], f[x], function, f[rebuilt], sums.in(f));
    };
    b.add({.reads = {gradient, x}, .writes = {gradient, rebuilt}, .call = call}, sums);
    b.add_gradient(x, gradient);
  };
  parts_->list.nodes.push_back({{.reads = {x}, .writes = {y}, .call = forward}, Recompute::activation, backward});
  return y;
}

Value UnitGraph::gate(Value x, Activation function) {
  ValueShape shape = parts_->list.shapes.at(x.index);
  expect(shape.width % 2 == 0 && !shape.type, "a gate's input has an odd width, or a type of its own");
  shape.width /= 2;
  const Value y = parts_->activated.emplace_back(parts_->list.make(shape));
  const auto forward = [=](const Frame& f) { f.pass.kernels.gate(f[y], f[x], function); };
  const auto backward = [=](Backward& b) {
    const Value dy = b.gradient_of(y);
    const Value dx = b.make_like(x);
    const Value rebuilt = b.may_rebuild_late(y, Recompute::activation) ? y : Value{};
    const ColumnSums sums;
    const auto call = [=](const Frame& f) {
      f.pass.kernels.gate_backward(f[dx], f[dy], f[x], function, f[rebuilt], sums.in(f));
    };
    b.add({.reads = {dy, x}, .writes = {dx, rebuilt}, .call = call}, sums);
    b.add_gradient(x, dx);
  };
  parts_->list.nodes.push_back({{.reads = {x}, .writes = {y}, .call = forward}, Recompute::activation, backward});
  return y;
}

Value UnitGraph::dropout(Value x, DropoutSite site) {
  if (site.probability == 0) return x;
  parts_->note_dropout(site);
  const Value y = parts_->make(parts_->width_of(x));
  const auto forward = [=](const Frame& f) {
    // An evaluation drops nothing, and then x is usually in y's place already.
    if (site.in(f.pass).probability > 0 || f[y].data != f[x].data)
      f.pass.kernels.dropout_add(f[y], f[x], {}, site.in(f.pass));
  };
  const auto backward = [=](Backward& b) { b.add_gradient(x, b.undo_dropout(b.gradient_of(y), site)); };
  parts_->list.nodes.push_back({{.writes = {y}, .reusable = {x}, .call = forward}, Recompute::activation, backward});
  return y;
}

Value UnitGraph::add(Value a, Value b) {
  expect(parts_->width_of(a) == parts_->width_of(b), "values of different widths are added");
  const Value y = parts_->make(parts_->width_of(a));
  const auto forward = [=](const Frame& f) { f.pass.kernels.add(f[y], f[b], f[a]); };
  const auto backward = [=](Backward& pass) {
    for (const Value term : {a, b}) {
      if (pass.wants(term)) pass.add_gradient(term, pass.gradient_of(y), /*shared=*/true);
    }
  };
  parts_->list.nodes.push_back(
      {{.reads = {a}, .writes = {y}, .reusable = {b}, .call = forward}, Recompute::block, backward});
  return y;
}

Value UnitGraph::scale(Value x, float factor) {
  if (factor == 1) return x;
  const auto scaling = [factor](Value to, Value from) {
    return Step{.writes = {to}, .reusable = {from}, .call = [=](const Frame& f) {
                  f.pass.kernels.scale(f[to], f[from], rounded_to(f.pass.storage.type, factor));
                }};
  };
  const Value y = parts_->make(parts_->width_of(x));
  const auto backward = [=](Backward& b) {
    const Value dx = b.make_like(x);
    b.add(scaling(dx, b.gradient_of(y)));
    b.add_gradient(x, dx);
  };
  parts_->list.nodes.push_back({scaling(y, x), Recompute::activation, backward});
  return y;
}

void UnitGraph::finish(Value output) {
  expect(!parts_->list.nodes.empty() && parts_->list.nodes.back().forward.writes.front() == output,
         "a unit's output is not that of its last layer");
  parts_->list.output = output;
  // Backward has no use for the output. Below the last level it is cheaper to keep the rest of what that layer makes,
  // such as a norm's statistics, than to run it again.
  for (Node& layer : parts_->list.nodes) {
    if (layer.forward.writes.front() == output) layer.rebuilt_from = Recompute::block;
  }

  Unit::Traits& traits = parts_->builder.unit;
  traits.output_width = parts_->width_of(output);
  traits.backward_reads_weights = parts_->backward_reads_weights || traits.is_block;
  traits.takes_prefix_trees = parts_->takes_prefix_trees;
  traits.overwrites_gradients = !parts_->has_embedding;  // a look-up adds to only some rows of its table
  auto unit = std::make_shared<GraphUnit>(std::move(traits), std::move(parts_->list));
  unit->schedule(Phase::backward, Recompute::none);  // so that a mistake shows here
  parts_->builder.model.units.push_back(std::move(unit));
}

Unit::Traits block_traits(int64_t index) { return {.name = "block " + std::to_string(index), .is_block = true}; }

}  // namespace shardwise
