#include "sharding/optimizer/momentum.h"

namespace shardwise {
namespace {

class MomentumOptimizer final : public Optimizer {
 public:
  // `state` is empty if there is none.
  MomentumOptimizer(std::string name, std::string state, const MomentumStep& step, ParameterGroups groups)
      : name_(std::move(name)), state_(std::move(state)), step_(step), groups_(std::move(groups)) {}

  std::string name() const override { return name_; }
  std::vector<OptimizerState> states(std::span<const Parameter* const> /*parameters*/, DType type) const override {
    return std::vector<OptimizerState>(state_.empty() ? 0 : 1, {state_, type});
  }
  void write_ops(UpdateOps& ops) const override { ops.fused(std::bind_front(&MomentumOptimizer::update, this)); }

 private:
  void update(const UpdateSlice& slice, const FusedUpdate& fused) const {
    const std::vector<Segment> segments = segments_of(slice, fused, groups_);
    for (const Segment& segment : slice.master.type == DType::fp32 ? joined(segments) : segments) {
      MomentumStep step = step_;
      step.rate = static_cast<float>(segment.rate);
      if (step.takes_sign) step.shrink = static_cast<float>(segment.rate * segment.weight_decay);
      if (!step.takes_sign) step.penalty = static_cast<float>(segment.weight_decay);
      kernels_of(fused).momentum_update(
          {segment.in(slice.master), state_.empty() ? Tensor{} : segment.in(slice.states[0]),
           segment.in(slice.gradient), segment.in(fused.weights), segment.noise},
          step, fused.verdict);
    }
  }

  std::string name_;
  std::string state_;
  MomentumStep step_;
  ParameterGroups groups_;
};

}  // namespace

std::shared_ptr<const Optimizer> make_sgd(double momentum, bool nesterov, ParameterGroups groups) {
  const auto mu = static_cast<float>(momentum);
  const MomentumStep step{
      .m_to_update = nesterov ? mu * mu : mu, .g_to_update = nesterov ? 1 + mu : 1, .m_to_m = mu, .g_to_m = 1};
  return std::make_shared<MomentumOptimizer>("SGD", momentum > 0 ? "sgd_momentum" : "", step, std::move(groups));
}

std::shared_ptr<const Optimizer> make_lion(double beta1, double beta2, ParameterGroups groups) {
  const MomentumStep step{.m_to_update = static_cast<float>(beta1),
                          .g_to_update = static_cast<float>(1 - beta1),
                          .m_to_m = static_cast<float>(beta2),
                          .g_to_m = static_cast<float>(1 - beta2),
                          .takes_sign = true};
  return std::make_shared<MomentumOptimizer>("Lion", "lion_momentum", step, std::move(groups));
}

}  // namespace shardwise
