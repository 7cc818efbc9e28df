// A loss that shardwise lacks: regression under the Huber loss, with the absolute error as a metric.
#include <cmath>

#include "toy_task.h"

using namespace shardwise;

namespace {

class HuberRegression final : public PredictionObjective {
 public:
  std::string name() const override { return "regression"; }
  std::vector<Input> inputs() const override { return {{"values", DType::fp32, 1}}; }
  std::vector<LossTerm> terms() const override { return {{"loss"}, {.name = "absolute_error", .weight = 0}}; }

  Value predict(UnitGraph& g, Value x) const override {
    return g.linear(g.norm(x, "norm", {.epsilon = 1e-5F}), {{"regressor", 1}});
  }

  // This is a plain loop. On a GPU you would launch a kernel on kernels.gpu_stream() instead.
  void score(const Scoring& s) const override {
    if (s.pass.kernels.gpu_stream() != nullptr) throw std::runtime_error("this loss needs --set device=cpu.");
    for (int64_t token = 0; token < s.predictions.rows; ++token) {
      const float error = *s.predictions.row<float>(token) - *s.pass.batch.inputs["values"].row<float>(token);
      const float slope = std::clamp(error, -1.0F, 1.0F);
      *s.terms[0].row<float>(token) = slope * (error - slope / 2);
      *s.terms[1].row<float>(token) = std::abs(error);
      if (s.gradient) *s.gradient.row<float>(token) = slope * s.pass.loss_weight;
    }
  }
};

}  // namespace

int main(int count, char** words) {
  Model model = toy::body();
  model.set_objective(std::make_shared<HuberRegression>());
  return toy::run({.name = "own_loss", .model = model}, count, words);
}
