#include "sharding/gradient_check.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "runtime/check/model_check.h"
#include "runtime/cpu/cpu_device.h"
#include "runtime/cpu/cpu_kernels.h"
#include "runtime/error.h"
#include "runtime/numerics/random.h"
#include "runtime/tuning.h"
#include "sharding/engine.h"

namespace shardwise {
namespace {

using Values = std::vector<float>;
using AllValues = std::vector<Values>;  // by parameter

double dot(const Values& one, const Values& other) {
  return std::inner_product(one.begin(), one.end(), other.begin(), 0.0);
}

// Changes no weight, and keeps the gradient as its state.
class GradientRecorder final : public Optimizer {
 public:
  std::string name() const override { return "gradient recorder"; }
  std::vector<OptimizerState> states(std::span<const Parameter* const> /*parameters*/, DType /*type*/) const override {
    return {{"gradient"}};
  }
  void write_ops(UpdateOps& ops) const override {
    ops.on_host([](const UpdateSlice& slice) {
      std::copy_n(slice.gradient.row<float>(), slice.gradient.columns, slice.states[0].row<float>());
    });
  }
};

// Steps that change no weight, on one rank.
class Probe {
 public:
  Probe(const Model& model, const Samples& samples, Recompute level)
      : batch_{samples, 0, std::min<int64_t>(2, samples.count())},
        job_(model, strategy_for(model, batch_, level),
             {.optimizer = std::make_shared<GradientRecorder>(),
              .workspace_bytes = cpu_workspace_bytes(kernel_needs(model, strategy_for(model, batch_, level)), 1)}),
        engine_(job_, compile(job_), *device_, *communicator_) {}

  double loss(const AllValues& weights) {
    engine_.load([&](int index, int64_t first, std::span<float> run) {
      std::copy_n(&weights[index][first], run.size(), run.begin());
    });
    return engine_.train(batch_, {}).loss;
  }

  AllValues gradients(const AllValues& weights) {
    if (!std::isfinite(loss(weights))) refuse("the loss of the first samples is not finite, or they have no target.");
    AllValues all = weights;
    engine_.state_reader()([&](std::string_view state, int index, int64_t first, const Tensor& run) {
      if (state != master_state) std::copy_n(run.row<float>(), run.columns, &all[index][first]);
    });
    return all;
  }

 private:
  static Strategy strategy_for(const Model& model, const Batch& batch, Recompute level) {
    expect(batch.count > 0, "the check of gradients is given no sample");
    return {.batch = {.sequence_length =
                          std::max(batch.samples.shape(0).tokens, batch.samples.shape(batch.count - 1).tokens),
                      .micro_batch = batch.count},
            .recompute = std::vector(model.block_count(), level)};
  }

  Batch batch_;
  Job job_;
  std::unique_ptr<Device> device_ = make_cpu_device(1);
  std::unique_ptr<Communicator> communicator_ = make_single_rank_communicator();
  Engine engine_;
};

// Biases of 0 and norms of 1 would hide a wrong term, so those are drawn too.
AllValues drawn_weights(Model model) {
  for (Parameter& parameter : model.parameters)
    parameter.deviation = parameter.deviation > 0 ? parameter.deviation : 0.1F;
  AllValues weights;
  for (int index = 0; index < std::ssize(model.parameters); ++index) {
    fresh_weights(model, 1)(index, 0, weights.emplace_back(model.parameters[index].elements()));
  }
  return weights;
}

// Along one direction, scaled to move the weights by a small share of their size. Empty if the two slopes agree.
std::string compare_slopes(Probe& probe, AllValues& weights, int index, const Values& gradient,
                           const Values& direction) {
  const Values kept = weights[index];
  const double length = std::sqrt(dot(direction, direction));
  if (length == 0) return "";
  const double claimed = dot(gradient, direction) / length;
  const double step = std::min(0.02 * std::sqrt(dot(kept, kept)), 0.01 / std::abs(claimed));
  double size = 1;
  const auto slope = [&](double distance) {
    double difference = 0;
    for (const double sign : {1, -1}) {
      for (size_t i = 0; i < kept.size(); ++i)
        weights[index][i] = static_cast<float>(kept[i] + sign * distance * direction[i] / length);
      const double loss = probe.loss(weights);
      size = std::max(size, std::abs(loss));
      difference += sign * loss;
    }
    return difference / (2 * distance);
  };
  const double coarse = slope(step);
  const double found = slope(step / 2);
  weights[index] = kept;
  // Halving the step shows what the loss's curvature costs, and the last term is its rounding in fp32.
  const double allowed = 0.01 * std::abs(found) + 2 * std::abs(found - coarse) + 1e-6 * size / step;
  if (std::abs(claimed - found) <= allowed) return "";
  return fmt::format("backward gives the loss a slope of {:.4g}, but finite differences give {:.4g}", claimed, found);
}

}  // namespace

std::vector<std::string> check_gradients(const Model& given, const Samples& samples) {
  check_model(given);
  const Model model = tuned(given, tuning_stated_in(given));  // so that graphs leave out the work for what is frozen
  AllValues weights = drawn_weights(model);
  Probe probe(model, samples, Recompute::none);
  const AllValues gradients = probe.gradients(weights);
  std::vector<std::string> faults(weights.size());
  for (int index = 0; index < std::ssize(weights); ++index) {
    if (model.parameters[index].frozen) continue;
    // The gradient's own direction shows a wrong size best, and a drawn one what is missing from it.
    Values drawn(weights[index].size());
    for (size_t i = 0; i < drawn.size(); ++i) drawn[i] = child_key(index, i) % 2 == 0 ? 1 : -1;
    const Parameter& parameter = model.parameters[index];
    if (parameter.zero_row >= 0)
      std::fill_n(&drawn[parameter.zero_row * parameter.shape.back()], parameter.shape.back(), 0);
    const bool finite = std::isfinite(dot(gradients[index], gradients[index]));
    faults[index] = finite ? compare_slopes(probe, weights, index, gradients[index], gradients[index])
                           : "its gradient is not finite";
    if (faults[index].empty()) faults[index] = compare_slopes(probe, weights, index, gradients[index], drawn);
  }

  for (const Recompute level : {Recompute::activation, Recompute::norms, Recompute::products, Recompute::block}) {
    const AllValues rebuilt = Probe(model, samples, level).gradients(weights);
    for (size_t index = 0; index < weights.size(); ++index) {
      if (faults[index].empty() && rebuilt[index] != gradients[index]) {
        faults[index] = fmt::format("its gradient at recompute level {} is not that of level 0", index_of(level));
      }
    }
  }

  std::vector<std::string> lines;
  for (size_t index = 0; index < faults.size(); ++index) {
    if (!faults[index].empty()) lines.push_back(model.parameters[index].name + ": " + faults[index]);
  }
  return lines;
}

}  // namespace shardwise
