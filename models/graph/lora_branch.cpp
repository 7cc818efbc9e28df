#include "models/graph/lora_branch.h"

namespace shardwise {

std::optional<LoraBranch> LoraBranch::make(UnitTuner& tuner, LayerList& list,
                                           const std::vector<Projection>& projections, Value x, uint32_t dropout_site) {
  const Lora& lora = tuner.tuning.lora;
  LoraBranch branch;
  branch.rank_ = lora.rank;
  branch.inputs_ = projections.front().inputs;
  Parameter down{.shape = {0, branch.inputs_}};
  Parameter up{.shape = {0, lora.rank}};
  const auto append = [](Parameter& stacked, const std::string& name, int64_t rows) {
    if (stacked.parts.empty()) stacked.name = name;
    stacked.parts.push_back({name, rows});
    stacked.shape.front() += rows;
  };
  for (const Projection& projection : projections) {
    if (tuner.tuning.adapted.contains(projection.name)) {
      branch.adapted_.push_back({branch.outputs_, projection.outputs});
      append(down, projection.lora_a(), lora.rank);
      append(up, projection.lora_b(), projection.outputs);
    }
    branch.outputs_ += projection.outputs;
  }
  if (branch.adapted_.empty()) return std::nullopt;

  branch.down_ = tuner.add(down);
  branch.up_ = tuner.add(up);
  branch.scale_ = lora.scale();
  branch.dropout_ = {static_cast<float>(lora.dropout), dropout_site};
  branch.x_ = x;
  branch.narrow_ = list.make({branch.width()});
  if (lora.dropout > 0) branch.dropped_ = list.make({branch.inputs_});
  if (projections.size() > 1) branch.spread_ = list.make({.width = branch.width(), .rows = branch.outputs_});
  return branch;
}

template <class Visit>
void LoraBranch::for_blocks(const Tensor& stacked, const Tensor& spread, const Visit& visit) const {
  int64_t row = 0;
  int64_t column = 0;
  for (const auto& [first, count] : adapted_) {
    visit(stacked.row_range(row, count), spread.row_range(first, count).column_range(column, rank_));
    row += count;
    column += rank_;
  }
}

Tensor LoraBranch::spread_up(const Frame& f, Value scratch) const {
  if (!scratch) return f.pass.weights[up_];
  f.pass.kernels.zero(f[scratch]);
  for_blocks(f.pass.weights[up_], f[scratch],
             [&](const Tensor& rows, const Tensor& block) { f.pass.kernels.convert(block, rows); });
  return f[scratch];
}

Tensor LoraBranch::dropped_input(const Frame& f, Value scratch) const {
  const Dropout dropout = dropout_.in(f.pass);
  if (dropout.probability == 0) return f[x_];
  f.pass.kernels.dropout_add(f[scratch], f[x_], {}, dropout);
  return f[scratch];
}

// `narrow` is kept at every recompute level. It is small, and rebuilding it would need x before backward starts.
void LoraBranch::join(LayerList& list, Layer& linear) const {
  const auto narrow = [*this](const Frame& f) {
    f.pass.kernels.matmul(f[narrow_], dropped_input(f, dropped_), f.pass.weights[down_],
                          {.transpose_b = true, .scale = scale_});
  };
  list.layers.push_back({.forward = {.reads = {x_},
                                     .writes = {narrow_, dropped_},
                                     .call = narrow,
                                     .flops = matmul_flops(inputs_ * width())},
                         .rebuilt_from = std::nullopt});
  linear.forward.reads.push_back(narrow_);
  linear.forward.writes.push_back(spread_);
  linear.parameters.insert(linear.parameters.end(), {down_, up_});
}

void LoraBranch::expand(const Frame& f, const Tensor& y, const Tensor& residual) const {
  f.pass.kernels.matmul(y, f[narrow_], spread_up(f, spread_), {.transpose_b = true, .residual = residual});
}

void LoraBranch::up_gradient(const Frame& f, const Tensor& dy, Value scratch) const {
  LayerKernels& kernels = f.pass.kernels;
  const Tensor& gradient = f.pass.gradients[up_];
  const bool accumulate = f.pass.accumulates(up_);
  if (!scratch) return kernels.matmul(gradient, dy, f[narrow_], {.transpose_a = true, .accumulate = accumulate});
  kernels.matmul(f[scratch], dy, f[narrow_], {.transpose_a = true});
  for_blocks(gradient, f[scratch], [&](const Tensor& rows, const Tensor& block) {
    accumulate ? kernels.dropout_add(rows, rows, block, {}) : kernels.convert(rows, block);
  });
}

Value LoraBranch::backward_to_narrow(Backward& b, Value dy) const {
  const Value gradient = b.make_like(narrow_);
  const Value spread = spread_ ? b.make_like(spread_) : Value{};
  const Value spread_gradient = spread_ ? b.make({width(), /*fp32=*/true, outputs_}) : Value{};
  const auto call = [=, *this](const Frame& f) {
    up_gradient(f, f[dy], spread_gradient);
    f.pass.kernels.matmul(f[gradient], f[dy], spread_up(f, spread), {.scale = scale_});
  };
  b.add({.reads = {dy, narrow_},
         .writes = {gradient, spread, spread_gradient},
         .call = call,
         .flops = matmul_flops(2 * width() * outputs_)});
  return gradient;
}

Step LoraBranch::down_gradient(Backward& b, Value narrow_gradient) const {
  const Value dropped = dropped_ ? b.make_like(dropped_) : Value{};
  const auto call = [=, *this](const Frame& f) {
    f.pass.kernels.matmul(f.pass.gradients[down_], f[narrow_gradient], dropped_input(f, dropped),
                          {.transpose_a = true, .accumulate = f.pass.accumulates(down_)});
  };
  return {.reads = {narrow_gradient, x_}, .writes = {dropped}, .call = call, .flops = matmul_flops(width() * inputs_)};
}

void LoraBranch::backward_to_input(const Frame& f, const Tensor& dx, const Tensor& narrow_gradient,
                                   const Tensor& earlier) const {
  f.pass.kernels.matmul(dx, narrow_gradient, f.pass.weights[down_], {.residual = dropped_ ? Tensor{} : earlier});
  if (dropped_) f.pass.kernels.dropout_add(dx, dx, earlier, dropout_.in(f.pass));
}

}  // namespace shardwise
