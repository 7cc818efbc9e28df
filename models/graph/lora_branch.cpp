#include "models/graph/lora_branch.h"

namespace shardwise {

std::optional<LoraBranch> LoraBranch::make(UnitTuner& tuner, NodeList& list, const std::vector<Projection>& projections,
                                           Value x, uint32_t dropout_site) {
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
  ColumnRange in_y;
  for (const Projection& projection : projections) {
    in_y = {in_y.first + in_y.count, projection.outputs};
    if (!tuner.tuning.adapted.contains(projection.name)) {
      branch.others_.push_back(in_y);
      continue;
    }
    branch.adapted_.push_back({in_y, {branch.width(), lora.rank}, branch.outputs_});
    branch.outputs_ += projection.outputs;
    append(down, projection.lora_a(), lora.rank);
    append(up, projection.lora_b(), projection.outputs);
  }
  if (branch.adapted_.empty()) return std::nullopt;

  branch.down_ = tuner.add(down);
  branch.up_ = tuner.add(up);
  branch.scale_ = lora.scale();
  branch.dropout_ = {static_cast<float>(lora.dropout), dropout_site};
  branch.x_ = x;
  branch.narrow_ = list.make({branch.width()});
  if (lora.dropout > 0) branch.dropped_ = list.make({branch.inputs_});
  return branch;
}

// `narrow` is kept at every recompute level. It is small, and rebuilding it would need x before backward starts.
void LoraBranch::join(NodeList& list, Node& linear) const {
  const auto narrow = [*this](const Frame& f) {
    f.pass.kernels.matmul_with_dropout(f[narrow_], f[x_], f.pass.weights[down_], {.transpose_b = true, .scale = scale_},
                                       Dropped::a, dropout_.in(f.pass), f[dropped_]);
  };
  list.nodes.push_back({.forward = {.reads = {x_},
                                    .writes = {narrow_, dropped_},
                                    .call = narrow,
                                    .flops = matmul_flops(inputs_ * width())},
                        .rebuilt_from = std::nullopt});
  linear.forward.reads.push_back(narrow_);
  linear.parameters.insert(linear.parameters.end(), {down_, up_});
}

void LoraBranch::expand(const Frame& f, const Tensor& y, const Tensor& residual) const {
  LayerKernels& kernels = f.pass.kernels;
  for (const Adapted& one : adapted_) {
    kernels.matmul(one.in_y.of(y), one.in_narrow.of(f[narrow_]), one.rows_of(f.pass.weights[up_]),
                   {.transpose_b = true, .residual = one.in_y.of(residual)});
  }
  for (const ColumnRange& other : others_)
    residual ? kernels.convert(other.of(y), other.of(residual)) : kernels.zero(other.of(y));
}

Value LoraBranch::backward_to_narrow(Backward& b, Value dy) const {
  const Value gradient = b.make_like(narrow_);
  const auto call = [=, *this](const Frame& f) {
    const bool accumulate = f.pass.accumulates(up_);  // asking counts as writing
    for (const Adapted& one : adapted_) {
      const Tensor its_dy = one.in_y.of(f[dy]);
      f.pass.kernels.matmul(one.rows_of(f.pass.gradients[up_]), its_dy, one.in_narrow.of(f[narrow_]),
                            {.transpose_a = true, .accumulate = accumulate});
      f.pass.kernels.matmul(one.in_narrow.of(f[gradient]), its_dy, one.rows_of(f.pass.weights[up_]), {.scale = scale_});
    }
  };
  b.add({.reads = {dy, narrow_}, .writes = {gradient}, .call = call, .flops = matmul_flops(2 * expansion())});
  return gradient;
}

Step LoraBranch::down_gradient(Backward& b, Value narrow_gradient) const {
  const Value dropped = dropped_ ? b.make_like(dropped_) : Value{};
  const auto call = [=, *this](const Frame& f) {
    f.pass.kernels.matmul_with_dropout(f.pass.gradients[down_], f[narrow_gradient], f[x_],
                                       {.transpose_a = true, .accumulate = f.pass.accumulates(down_)}, Dropped::b,
                                       dropout_.in(f.pass), f[dropped]);
  };
  return {.reads = {narrow_gradient, x_}, .writes = {dropped}, .call = call, .flops = matmul_flops(width() * inputs_)};
}

void LoraBranch::backward_to_input(const Frame& f, const Tensor& dx, const Tensor& narrow_gradient,
                                   const Tensor& earlier) const {
  f.pass.kernels.matmul_with_dropout(dx, narrow_gradient, f.pass.weights[down_], {.residual = earlier},
                                     Dropped::product, dropout_.in(f.pass), {});
}

}  // namespace shardwise
