#include "sharding/optimizer/muon.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "runtime/tuning.h"

namespace shardwise {
namespace {

// A parameter of three dimensions is a stack of matrices only if it holds experts, and not if it is a convolution's.
std::set<std::string> matrices_of_blocks(const Model& model) {
  std::set<std::string> experts;
  for (const Projection& projection : projections_of(model)) {
    if (projection.experts > 0) experts.insert(projection.weight());
  }
  std::set<std::string> names;
  for (const auto& unit : model.units) {
    for (const int index : unit->traits().parameters) {
      const Parameter& parameter = model.parameters[index];
      if (unit->traits().is_block && parameter.role() == ParameterRole::matrix &&
          (parameter.shape.size() == 2 || experts.contains(parameter.name)))
        names.insert(parameter.name);
    }
  }
  return names;
}

// The Newton-Schulz iteration X = a X + (b G + c G G) X, with G = X X'. A tall matrix is taken as its transpose.
class Orthogonaliser {
 public:
  Orthogonaliser(const Tensor& direction, DType type, Carver& scratch)
      : is_tall_(direction.rows > direction.columns),
        x_(scratch.take(type, direction.rows, direction.columns)),
        next_(scratch.take(type, direction.rows, direction.columns)),
        gram_(scratch.take(type, std::min(x_.rows, x_.columns), std::min(x_.rows, x_.columns))),
        polynomial_(scratch.take(type, gram_.rows, gram_.rows)),
        widened_(scratch.take(DType::fp32, 1, std::min<int64_t>(x_.elements(), 1 << 22))),
        squares_(scratch.take(DType::byte, 1, sizeof(ExactSum))),
        factor_(scratch.take(DType::byte, 1, sizeof(GradientVerdict))) {}

  void run(Kernels& kernels, const Tensor& direction, int steps) {
    normalise(kernels, flat(direction));
    for (int step = 0; step < steps; ++step) iterate(kernels);
    kernels.convert(flat(direction), flat(x_));
  }

 private:
  static Tensor flat(const Tensor& dense) { return dense.reshaped(1, dense.elements()); }

  void normalise(Kernels& kernels, const Tensor& values) const {
    kernels.zero(squares_);
    for (int64_t first = 0; first < values.columns; first += widened_.columns) {
      const Tensor some = widened_.reshaped(1, std::min(widened_.columns, values.columns - first));
      kernels.convert(some, values.column_range(first, some.columns));
      kernels.add_squares(squares_.row<ExactSum>(), some);
    }
    kernels.find_unit_factor(factor_.row<GradientVerdict>(), squares_.row<ExactSum>());
    kernels.momentum_update({.gradient = values, .result = flat(x_)}, {}, factor_.row<GradientVerdict>());
  }

  // With H = (c / b) G, the polynomial is (b b / c) (H + H H), which needs no scaled sum.
  void iterate(Kernels& kernels) {
    constexpr float a = 3.4445F;
    constexpr float b = -4.7750F;
    constexpr float c = 2.0315F;
    kernels.matmul(gram_, x_, x_, {.transpose_a = is_tall_, .transpose_b = !is_tall_, .scale = c / b});
    kernels.matmul(polynomial_, gram_, gram_, {.residual = gram_});
    kernels.scale(polynomial_, polynomial_, b * b / c);
    kernels.scale(next_, x_, a);
    kernels.matmul(next_, is_tall_ ? x_ : polynomial_, is_tall_ ? polynomial_ : x_, {.residual = next_});
    std::swap(x_, next_);
  }

  bool is_tall_;
  Tensor x_, next_, gram_, polynomial_, widened_, squares_, factor_;
};

class Muon final : public Optimizer, public MatrixRule {
 public:
  Muon(const MuonSettings& settings, const Model& model)
      : settings_(settings),
        groups_{settings.adam.weight_decay, settings.adam.by_tensor},
        adam_(make_adamw(settings.adam)),
        matrices_(matrices_of_blocks(model)) {}

  std::string name() const override { return "Muon"; }
  std::vector<OptimizerState> states(std::span<const Parameter* const> parameters, DType type) const override {
    if (takes(*parameters.front())) return {{"muon_momentum", type}};
    return adam_->states(parameters, type);
  }
  void write_ops(UpdateOps& ops) const override { adam_->write_ops(ops); }
  const MatrixRule* matrix_rule() const override { return this; }

  bool takes(const Parameter& parameter) const override { return matrices_.contains(parameter.name); }

  void begin(const UpdateSlice& slice, const FusedUpdate& fused) const override {
    const double mu = settings_.momentum;
    const double kept = settings_.nesterov ? mu * mu : mu;
    const MomentumStep step{.m_to_update = static_cast<float>(kept),
                            .g_to_update = static_cast<float>(1 - kept),
                            .m_to_m = static_cast<float>(mu),
                            .g_to_m = static_cast<float>(1 - mu)};
    const std::vector<Segment> segments = segments_of(slice, fused, {});
    for (const Segment& segment : slice.states[0].type == DType::fp32 ? joined(segments) : segments) {
      kernels_of(fused).momentum_update(
          {{}, segment.in(slice.states[0]), segment.in(slice.gradient), segment.in(fused.weights), segment.noise}, step,
          fused.verdict);
    }
  }

  void transform(LayerKernels* kernels, const Tensor& direction, DType type, Carver& scratch) const override {
    Orthogonaliser orthogonaliser(direction, type, scratch);
    if (kernels != nullptr) orthogonaliser.run(static_cast<Kernels&>(*kernels), direction, settings_.ns_steps);
  }

  double flops(int64_t rows, int64_t columns) const override {
    const auto side = static_cast<double>(std::min(rows, columns));
    return settings_.ns_steps * 2 * side * side * (2 * static_cast<double>(std::max(rows, columns)) + side);
  }

  void finish(const UpdateSlice& slice, const FusedUpdate& fused) const override {
    for (const Segment& segment : segments_of(slice, fused, groups_, /*apart=*/true)) {
      const auto rows = static_cast<double>(segment.rows);
      const auto columns = static_cast<double>(segment.columns);
      const double scale =
          settings_.matches_adamw ? 0.2 * std::sqrt(std::max(rows, columns)) : std::sqrt(std::max(1.0, rows / columns));
      const MomentumStep step{.rate = static_cast<float>(segment.rate * scale),
                              .shrink = static_cast<float>(segment.rate * segment.weight_decay),
                              .uses_factor = false};
      kernels_of(fused).momentum_update(
          {segment.in(slice.master), {}, segment.in(slice.gradient), segment.in(fused.weights), segment.noise}, step,
          fused.verdict);
    }
  }

 private:
  MuonSettings settings_;
  ParameterGroups groups_;
  std::shared_ptr<const Optimizer> adam_;
  std::set<std::string> matrices_;
};

}  // namespace

std::shared_ptr<const Optimizer> make_muon(const MuonSettings& settings, const Model& model) {
  return std::make_shared<Muon>(settings, model);
}

}  // namespace shardwise
