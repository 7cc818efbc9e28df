// The unit graph's mixture of experts: route, sort the rows by expert, run each expert's MLP, and add up.
//
// A router's weight scales the activation before the last projection, and not the expert's output. That is the same
// product, and backward then has no need of the outputs, which are the largest value.
#include "models/graph/expert_linear.h"
#include "models/graph/parts.h"
#include "runtime/error.h"

namespace shardwise {
namespace {

constexpr const char* peak_load_term = "expert_peak_load";
constexpr const char* in_use_term = "experts_in_use";
constexpr const char* balance_term = "aux_loss";

struct RouteValues {
  Routes in(const Frame& f) const { return {f[probabilities], f[choices], f[shares], normalized}; }

  Value probabilities, choices, shares;
  bool normalized;
};

void report_loads(const Frame& f, const Routes& routes, const Tensor& memory, const ExpertOptions& options) {
  const Pass& pass = f.pass;
  if (pass.term(peak_load_term).sum == nullptr) return;  // The pass is repeated, or generates text.
  const Tensor figures = memory.reshaped(memory.columns, memory.rows);
  const Tensor totals = options.balance_weight ? pass.shared : Tensor{};
  pass.kernels.experts().tally({pass.batch.row_offsets, options.layer, options.layers, figures, totals}, routes);
  pass.add_to_term(peak_load_term, figures.row_range(0, 1));
  pass.add_to_term(in_use_term, figures.row_range(1, 1));
  if (totals && options.layer + 1 == options.layers) pass.add_to_term(balance_term, figures.row_range(2, 1));
}

RouteValues append_router(NodeList& list, Value logits, const ExpertOptions& options) {
  // The experts' loads are counted over whole rows.
  const auto for_all_tokens = [&](int64_t width) {
    return list.make({.width = width, .type = DType::fp32, .is_expanded = true});
  };
  const RouteValues routes{for_all_tokens(options.experts), list.make({options.chosen, DType::int32}),
                           list.make({options.chosen, DType::fp32}), options.normalizes};
  const Value figures = for_all_tokens(3);
  const auto forward = [=](const Frame& f) {
    f.pass.kernels.experts().route(routes.in(f), f[logits]);
    report_loads(f, routes.in(f), f[figures], options);
  };
  const auto backward = [=](Backward& b) {
    const Value share_gradient = b.gradient_of(routes.shares);
    const Value gradient = b.make_like(logits);
    const auto call = [=](const Frame& f) {
      BalanceGradient balance;
      if (options.balance_weight) balance = {f.pass.shared, f.pass.batch.positions, f.pass.term(balance_term).gradient};
      f.pass.kernels.experts().route_backward(f[gradient], f[share_gradient], routes.in(f), balance);
    };
    b.add({.reads = {share_gradient, routes.probabilities, routes.choices},
           .writes = {gradient},
           .call = call,
           .needs_whole_rows = true});
    b.add_gradient(logits, gradient);
  };
  list.nodes.push_back({.forward = {.reads = {logits},
                                    .writes = {routes.shares, routes.probabilities, routes.choices, figures},
                                    .call = forward,
                                    .needs_whole_rows = true},
                        .backward = backward,
                        .tileable = false});
  return routes;
}

struct SortedValues {
  Value places, tokens, shares, offsets;
};

// Backward always sorts again. That is cheap, and each tile of tokens has offsets of its own.
SortedValues append_sort(NodeList& list, const RouteValues& routes, const ExpertOptions& options) {
  const SortedValues sorted{list.make({options.chosen, DType::int32}), list.make({1, DType::int32, options.chosen}),
                            list.make({1, DType::fp32, options.chosen}),
                            list.make({.width = 1, .type = DType::int32, .fixed_rows = options.experts + 1})};
  const auto forward = [=](const Frame& f) {
    f.pass.kernels.experts().sort({f[sorted.places], f[sorted.tokens], f[sorted.shares], f[sorted.offsets]},
                                  {.choices = f[routes.choices], .shares = f[routes.shares]});
  };
  const auto backward = [=](Backward& b) {
    const Value given = b.gradient_of(sorted.shares);
    const Value gradient = b.make_like(routes.shares);
    const auto call = [=](const Frame& f) {
      const int64_t rows = f[given].rows;
      f.pass.kernels.embed(f[gradient].reshaped(rows, 1), f[given], f[sorted.places].reshaped(rows, 1),
                           /*accumulate=*/false);
    };
    b.add({.reads = {given, sorted.places}, .writes = {gradient}, .call = call});
    b.add_gradient(routes.shares, gradient);
  };
  list.nodes.push_back({{.reads = {routes.shares, routes.choices},
                         .writes = {sorted.shares, sorted.places, sorted.tokens, sorted.offsets},
                         .call = forward},
                        Recompute::none,
                        backward});
  return sorted;
}

// These two steps are each other's backward pass.
Step dispatch(Value rows, Value by_token, const SortedValues& sorted) {
  return {.reads = {by_token, sorted.tokens}, .writes = {rows}, .call = [=](const Frame& f) {
            f.pass.kernels.embed(f[rows], f[by_token], f[sorted.tokens], /*accumulate=*/false);
          }};
}
Step combine(Value by_token, Value rows, const SortedValues& sorted, Value added) {
  return {.reads = {rows, sorted.places, added}, .writes = {by_token}, .call = [=](const Frame& f) {
            f.pass.kernels.experts().combine(f[by_token], f[rows], f[sorted.places], f[added]);
          }};
}

Value append_dispatch(NodeList& list, Value x, const SortedValues& sorted, int64_t chosen) {
  const Value rows = list.make({.width = list.shapes[x.index].width, .rows_per_token = chosen});
  const auto backward = [=](Backward& b) {
    const Value dx = b.make_like(x);
    b.add(combine(dx, b.gradient_of(rows), sorted, b.gradient_of(x)));
    b.replace_gradient(x, dx);
  };
  list.nodes.push_back({dispatch(rows, x, sorted), Recompute::none, backward});  // The copies are never kept.
  return rows;
}

Value append_combine(NodeList& list, Value rows, const SortedValues& sorted, Value added) {
  const Value y = list.make({list.shapes[rows.index].width});
  const auto backward = [=](Backward& b) {
    if (b.wants(added)) b.add_gradient(added, b.gradient_of(y), /*shared=*/true);
    if (!b.wants(rows)) return;
    const Value gradient = b.make_like(rows);
    b.add(dispatch(gradient, b.gradient_of(y), sorted));
    b.add_gradient(rows, gradient);
  };
  list.nodes.push_back({combine(y, rows, sorted, added), Recompute::block, backward});
  return y;
}

class ScaleRows final : public Layer {
 public:
  // The scratch values are the factors and their gradient in fp32.
  Traits traits(const std::vector<ValueShape>& inputs) const override {
    expect(inputs[1].width == 1 && inputs[1].rows_per_token == inputs[0].rows_per_token,
           "rows are scaled by something other than one factor each");
    const ValueShape factors{1, DType::fp32, inputs[0].rows_per_token};
    return {.output = inputs[0],
            .scratch = {factors, factors},
            .is_token_wise = true,
            .recomputed_from = Recompute::activation};
  }
  void forward(const Call& call) const override {
    call.pass.kernels.experts().scale_rows(call.output, call.inputs[0], factors_in(call));
  }
  void backward(const Call& call) const override {
    call.pass.kernels.experts().scale_rows_backward(call.input_gradients[0], call.scratch[1], call.output_gradient,
                                                    call.inputs[0], factors_in(call));
    if (call.input_gradients[1]) call.pass.kernels.convert(flat(call.input_gradients[1]), flat(call.scratch[1]));
  }

 private:
  static Tensor flat(const Tensor& column) { return column.reshaped(1, column.rows); }
  static Tensor factors_in(const Call& call) {
    if (call.inputs[1].type == DType::fp32) return call.inputs[1];
    call.pass.kernels.convert(flat(call.scratch[0]), flat(call.inputs[1]));
    return call.scratch[0];
  }
};

void declare_terms(Model& model, const ExpertOptions& options) {
  if (options.balance_weight) {
    expect(model.shared_width == (options.layer == 0 ? 0 : 2 * options.experts),
           "the layers of experts that share a load-balancing loss differ in size, or are not numbered in order");
    model.shared_width = 2 * options.experts;
    model.add_term({balance_term, Divisor::rows, *options.balance_weight});
  }
  for (const char* name : {peak_load_term, in_use_term}) model.add_term({name, Divisor::tokens, /*weight=*/0});
}

}  // namespace

Value UnitGraph::scale_rows(Value x, Value factors) { return layer("", std::make_shared<ScaleRows>(), {x, factors}); }

Value UnitGraph::experts(Value x, const std::string& name, const ExpertOptions& options) {
  const int64_t width = parts_->width_of(x);
  expect(options.chosen >= 1 && options.chosen <= options.experts && options.experts <= ExpertKernels::most_experts,
         "a token chooses no expert or more than there are, or there are too many");
  expect(!options.add || parts_->width_of(options.add) == width, "experts add a value of another width");
  UnitBuilder& builder = parts_->builder;
  NodeList& list = parts_->list;
  builder.unit.has_experts = true;
  declare_terms(builder.model, options);

  const Value logits = linear(x, {{name + ".gate", options.experts}}, {.bias = false, .is_linear_module = false});
  const SortedValues sorted = append_sort(list, append_router(list, logits, options), options);
  const auto project = [&](Value rows, const std::string& parameter, int64_t outputs) {
    const int64_t inputs = list.shapes[rows.index].width;
    const ExpertLinear linear{.x = rows,
                              .y = list.make({.width = outputs, .rows_per_token = options.chosen}),
                              .offsets = sorted.offsets,
                              .weight = builder.add({.name = parameter,
                                                     .shape = {options.experts, outputs, inputs},
                                                     .deviation = builder.deviation,
                                                     .stays_packed = true}),
                              .projection = {.name = builder.prefix + parameter,
                                             .inputs = inputs,
                                             .outputs = outputs,
                                             .experts = options.experts},
                              .rows_per_token = options.chosen};
    linear.append_to(list, Recompute::products);
    parts_->offer_for_tuning(linear, {linear.projection});
    return linear.y;
  };
  Value h = project(append_dispatch(list, x, sorted, options.chosen), name + ".experts.gate_up_proj",
                    2 * options.inner_width);
  h = project(scale_rows(gate(h, options.activation), sorted.shares), name + ".experts.down_proj", width);
  return append_combine(list, h, sorted, options.add);
}

}  // namespace shardwise
