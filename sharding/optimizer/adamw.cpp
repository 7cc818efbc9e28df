#include "sharding/optimizer/adamw.h"

#include <cmath>

#include "runtime/kernels.h"

namespace shardwise {
namespace {

class AdamW final : public Optimizer {
 public:
  explicit AdamW(const AdamSettings& settings) : settings_(settings) {}

  std::string name() const override { return "AdamW"; }
  std::vector<OptimizerState> states(std::span<const Parameter* const> /*parameters*/, DType type) const override {
    return {{"first_moment", type}, {"second_moment", type}};
  }
  void write_ops(UpdateOps& ops) const override { ops.fused(std::bind_front(&AdamW::update, this)); }

 private:
  AdamStep step_of(const UpdateSlice& slice) const {
    const auto correction = [&](double beta) {
      return settings_.bias_correction ? 1 - std::pow(beta, slice.update) : 1;
    };
    return {.rate = slice.learning_rate,
            .beta1 = settings_.beta1,
            .beta2 = settings_.beta2,
            .epsilon = settings_.epsilon,
            .weight_decay = settings_.weight_decay,
            .first_correction = correction(settings_.beta1),
            .second_correction = correction(settings_.beta2),
            .decoupled = settings_.decoupled};
  }

  // One launch serves fp32 state. Stochastic rounding to bf16 takes one for each parameter, whose noise it needs.
  void update(const UpdateSlice& slice, const FusedUpdate& fused) const {
    const auto launch = [&](int64_t first, int64_t count, int64_t decayed, const RoundingNoise& noise) {
      const auto part = [&](const Tensor& whole) { return whole ? whole.column_range(first, count) : whole; };
      static_cast<Kernels&>(fused.kernels)
          .adamw({part(slice.master), part(slice.states[0]), part(slice.states[1]), part(slice.gradient),
                  part(fused.weights), decayed, noise},
                 step_of(slice), fused.verdict);
    };
    const auto decayed_in = [](const ParameterRun& run) { return run.parameter->decays() ? run.padded_count : 0; };
    if (slice.master.type == DType::fp32) {
      int64_t decayed = 0;  // A bucket has the parameters with weight decay first.
      for (const ParameterRun& run : slice.runs) decayed += decayed_in(run);
      return launch(0, slice.master.columns, decayed, {});
    }
    for (const ParameterRun& run : slice.runs)
      launch(run.offset, run.padded_count, decayed_in(run), {child_key(fused.rounding_key, run.index), run.first});
  }

  AdamSettings settings_;
};

}  // namespace

std::shared_ptr<const Optimizer> make_adamw(const AdamSettings& settings) { return std::make_shared<AdamW>(settings); }

}  // namespace shardwise
