// The kinds of layer, but for attention, RoPE and the linear layer. Each states its forward step, the recompute level
// from which that is run again, its backward steps and its FLOPs.
#include "models/unit_graph.h"

#include <algorithm>
#include <numeric>

#include "models/graph/graph_unit.h"
#include "models/tuning/tunable_head.h"
#include "runtime/error.h"

namespace shardwise {
namespace {

Tensor ids_of(const EmbeddingTable& table, const Pass& pass) {
  return table.ids.empty() ? pass.batch.positions : pass.batch.inputs[table.ids];
}

}  // namespace

UnitGraph::UnitGraph(Model& model, Unit::Traits traits, std::string prefix, float deviation)
    : parameters_{model, std::move(traits), std::move(prefix), deviation} {}

std::vector<size_t> UnitGraph::parameters_since(size_t first) const {
  std::vector<size_t> numbers(parameters_.unit.parameters.size() - first);
  std::iota(numbers.begin(), numbers.end(), first);
  return numbers;
}

Value UnitGraph::input() {
  expect(!parameters_.model.units.empty(), "a model's first unit has no input");
  if (!list_.input) list_.input = make(parameters_.model.units.back()->traits().output_width);
  return list_.input;
}

Value UnitGraph::embedding(const std::vector<EmbeddingTable>& tables, int64_t width) {
  const size_t first = parameters_.unit.parameters.size();
  for (const EmbeddingTable& table : tables) {
    parameters_.add({.name = table.name + ".weight",
                     .shape = {table.rows, width},
                     .deviation = parameters_.deviation,
                     .zero_row = table.padding_id});
  }
  has_embedding_ = true;
  const Value y = make(width);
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
  list_.layers.push_back(
      {{.writes = {y}, .call = forward}, Recompute::block, backward, parameters_since(first), /*tileable=*/false});
  return y;
}

Value UnitGraph::norm(Value x, const std::string& name, const NormOptions& options) {
  const LayerNorm layer = parameters_.norm(name, width_of(x), options.epsilon, options.rms);
  backward_reads_weights_ = true;
  const Value y = make(width_of(x));
  const Value statistics = make(2, /*fp32=*/true);
  const auto forward = [=](const Frame& f) { layer.forward(f.pass, f[y], f[statistics], f[x]); };
  const auto backward = [=](Backward& b) {
    const Value dy = b.gradient_of(y);
    const Value earlier = b.gradient_of(x);
    const Value dx = b.wants(x) ? b.make_like(x) : Value{};
    b.add({.reads = {x, statistics}, .writes = {dx}, .reusable = {dy, earlier}, .call = [=](const Frame& f) {
             layer.backward(f.pass, f[dx], f[dy], f[x], f[statistics], f[earlier]);
           }});
    b.replace_gradient(x, dx);
  };
  list_.layers.push_back({{.reads = {x}, .writes = {y, statistics}, .call = forward},
                          Recompute::norms,
                          backward,
                          parameters_since(layer.first)});
  return y;
}

Value UnitGraph::linear(Value x, const std::vector<Parameter::Part>& projections, const LinearOptions& options) {
  const int64_t inputs = width_of(x);
  int64_t outputs = 0;
  for (const Parameter::Part& projection : projections) outputs += projection.rows;
  expect(!options.add || width_of(options.add) == outputs, "a linear layer adds a value of another width");
  expect(!options.conv1d || projections.size() == 1, "Conv1D weights cannot be joined");

  Linear layer{.first = parameters_.unit.parameters.size(), .has_bias = options.bias};
  if (options.conv1d) {
    parameters_.add({.name = projections.front().name + ".weight", .shape = {inputs, outputs}});
    if (options.bias) parameters_.add({.name = projections.front().name + ".bias", .shape = {outputs}});
  } else {
    layer = parameters_.linear(projections, inputs, options.bias);
  }
  parameters_.model.parameters[parameters_.unit.parameters[layer.first]].deviation =
      options.deviation.value_or(parameters_.deviation);
  backward_reads_weights_ = true;

  LinearLayer linear{.x = x,
                     .y = make(outputs),
                     .added = options.add,
                     .dropout = options.dropout,
                     .follows_activation = std::ranges::count(activated_, x) > 0,
                     .inputs = inputs,
                     .outputs = outputs,
                     .pieces = {{layer, {0, outputs}}}};
  for (const auto& [name, rows] : projections)
    linear.projections.push_back({parameters_.prefix + name, inputs, rows, options.conv1d});
  // A sum with the residual stream is narrow, and kept up to the last level.
  linear.append_to(list_, options.add ? Recompute::block : Recompute::products);
  return linears_.emplace(list_.layers.size() - 1, std::move(linear)).first->second.y;
}

Value UnitGraph::activation(Value x, Activation function) {
  const Value y = activated_.emplace_back(make(width_of(x)));
  const auto forward = [=](const Frame& f) { f.pass.kernels.activate(f[y], f[x], function); };
  const auto backward = [=](Backward& b) {
    const Value gradient = b.own_gradient_of(y);
    const Value rebuilt = b.may_rebuild_late(y, Recompute::activation) ? y : Value{};
    b.add({.reads = {gradient, x}, .writes = {gradient, rebuilt}, .call = [=](const Frame& f) {
             f.pass.kernels.activate_backward(f[gradient], f[x], function, f[rebuilt]);
           }});
    b.add_gradient(x, gradient);
  };
  list_.layers.push_back({{.reads = {x}, .writes = {y}, .call = forward}, Recompute::activation, backward});
  return y;
}

Value UnitGraph::gate(Value x, Activation function) {
  expect(width_of(x) % 2 == 0, "a gate's input has an odd width");
  const Value y = activated_.emplace_back(make(width_of(x) / 2));
  const auto forward = [=](const Frame& f) { f.pass.kernels.gate(f[y], f[x], function); };
  const auto backward = [=](Backward& b) {
    const Value dy = b.gradient_of(y);
    const Value dx = b.make_like(x);
    const Value rebuilt = b.may_rebuild_late(y, Recompute::activation) ? y : Value{};
    b.add({.reads = {dy, x}, .writes = {dx, rebuilt}, .call = [=](const Frame& f) {
             f.pass.kernels.gate_backward(f[dx], f[dy], f[x], function, f[rebuilt]);
           }});
    b.add_gradient(x, dx);
  };
  list_.layers.push_back({{.reads = {x}, .writes = {y}, .call = forward}, Recompute::activation, backward});
  return y;
}

Value UnitGraph::dropout(Value x, DropoutSite site) {
  if (site.probability == 0) return x;
  const Value y = make(width_of(x));
  const auto forward = [=](const Frame& f) {
    // An evaluation drops nothing, and then x is usually in y's place already.
    if (site.in(f.pass).probability > 0 || f[y].data != f[x].data)
      f.pass.kernels.dropout_add(f[y], f[x], {}, site.in(f.pass));
  };
  const auto backward = [=](Backward& b) { b.add_gradient(x, b.undo_dropout(b.gradient_of(y), site)); };
  list_.layers.push_back({{.writes = {y}, .reusable = {x}, .call = forward}, Recompute::activation, backward});
  return y;
}

void UnitGraph::finish(Value output) {
  expect(!list_.layers.empty() && list_.layers.back().forward.writes.front() == output,
         "a unit's output is not that of its last layer");
  list_.output = output;
  // Backward has no use for the output. Below the last level it is cheaper to keep the rest of what that layer makes,
  // such as a norm's statistics, than to run it again.
  for (Layer& layer : list_.layers) {
    if (layer.forward.writes.front() == output) layer.rebuilt_from = Recompute::block;
  }

  Unit::Traits& traits = parameters_.unit;
  traits.output_width = width_of(output);
  traits.backward_reads_weights = backward_reads_weights_ || traits.is_block;
  traits.overwrites_gradients = !has_embedding_;  // a look-up adds to only some rows of its table
  auto unit = std::make_shared<GraphUnit>(std::move(traits), std::move(list_), std::move(linears_));
  unit->schedule(Phase::backward, Recompute::none);  // so that a mistake shows here
  parameters_.model.units.push_back(std::move(unit));
}

Unit::Traits block_traits(int64_t index) { return {.name = "block " + std::to_string(index), .is_block = true}; }

void add_language_head(Model& model, const std::string& norm_name, const NormOptions& norm, bool tied) {
  const Parameter tokens = model.parameters.at(token_table);
  UnitBuilder head{model, {.name = "head"}};
  const LayerNorm layer = head.norm(norm_name, tokens.shape.back(), norm.epsilon, norm.rms);
  head.unit.parameters.push_back(
      tied ? token_table
           : model.add_parameter({.name = head_table_name, .shape = tokens.shape, .deviation = tokens.deviation}));
  const std::shared_ptr<const Unit> unit =
      make_language_head(head.unit, layer, tokens.shape.back(), tokens.shape.front());
  model.units.push_back(std::make_shared<TunableHead>(unit->traits(), unit));
}

}  // namespace shardwise
