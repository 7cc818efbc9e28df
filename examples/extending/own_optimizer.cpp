// An optimizer that shardwise lacks: Lion. shardwise shards its momentum, offloads it and saves it in checkpoints.
#include <cmath>

#include "toy_task.h"

using namespace shardwise;

namespace {

class Lion final : public Optimizer {
 public:
  std::string name() const override { return "Lion"; }
  std::vector<OptimizerState> states(std::span<const Parameter* const> /*parameters*/, DType /*type*/) const override {
    return {{"momentum"}};
  }
  void write_ops(UpdateOps& ops) const override { ops.on_host(update); }

 private:
  static void update(const UpdateSlice& slice) {
    auto* weights = slice.master.row<float>();
    auto* momentum = slice.states[0].row<float>();
    const auto* gradient = slice.gradient.row<float>();
    const auto rate = static_cast<float>(slice.learning_rate);
    for (const ParameterRun& run : slice.runs) {
      const float decay = run.parameter->role() == ParameterRole::matrix ? 0.1F : 0;
      for (int64_t i = run.offset; i < run.offset + run.count; ++i) {
        const float mixed = 0.9F * momentum[i] + 0.1F * gradient[i];
        const float sign = mixed == 0 ? 0 : std::copysign(1.0F, mixed);
        weights[i] -= rate * (sign + decay * weights[i]);
        momentum[i] = 0.99F * momentum[i] + 0.01F * gradient[i];
      }
    }
  }
};

}  // namespace

int main(int count, char** words) {
  const Model model = toy::with_classifier(toy::body());
  return toy::run({.name = "own_optimizer", .model = model, .optimizer = std::make_shared<Lion>()}, count, words);
}
