// What the examples in this folder share: made-up samples, the start of a model, and a main function.
#pragma once

#include <shardwise/shardwise.h>

#include <algorithm>
#include <functional>
#include <iostream>
#include <random>

namespace toy {

using namespace shardwise;

constexpr int64_t features = 4;
constexpr int64_t width = 32;

// Each token has four random "features". Its "targets" is the place of the largest, and its "values" is that feature.
class Points final : public Samples {
 public:
  Points(int64_t first, int64_t count) : first_(first), count_(count) {}

  int64_t count() const override { return count_; }
  SampleShape shape(int64_t /*index*/) const override { return {.tokens = 16, .targets = 16}; }
  void read(int64_t index, const NamedTensors& inputs) const override {
    std::mt19937 random(first_ + index);
    for (int64_t token = 0; token < shape(index).tokens; ++token) {
      auto* point = inputs["features"].row<float>(token);
      std::generate_n(point, features, [&] { return std::normal_distribution<float>()(random); });
      const float* largest = std::max_element(point, point + features);
      for (const auto& [name, tensor] : inputs.tensors) {
        if (name == "targets") *tensor.row<int32_t>(token) = static_cast<int32_t>(largest - point);
        if (name == "values") *tensor.row<float>(token) = *largest;
      }
    }
  }

 private:
  int64_t first_, count_;
};

inline Value gelu(UnitGraph& g, Value x) { return g.activation(x, Activation::gelu_tanh); }

// A stem and three residual MLPs, without a head.
inline Model body(const std::function<Value(UnitGraph&, Value)>& activation = gelu) {
  Model model{.inputs = {{"features", DType::fp32, features}}};
  UnitGraph stem(model, {.name = "stem"}, "", /*deviation=*/0.3F);
  stem.finish(stem.linear(stem.data("features"), {{"stem", width}}));
  for (int index = 0; index < 3; ++index) {
    UnitGraph g(model, block_traits(index), "blocks." + std::to_string(index) + ".", /*deviation=*/0.1F);
    const Value x = g.input();
    const Value wide = g.linear(g.norm(x, "norm", {.epsilon = 1e-5F}), {{"expand", 2 * width}});
    g.finish(g.linear(activation(g, wide), {{"contract", width}}, {.add = x}));
  }
  return model;
}

inline Model with_classifier(Model model) {
  model.inputs.push_back({"targets"});
  UnitBuilder head{model, {.name = "head"}};
  const LayerNorm norm = head.norm("norm", width, 1e-5F);
  head.linear({{"classifier", features}}, width, /*has_bias=*/false);
  model.units.push_back(make_language_head(head.unit, norm, width, features));
  return model;
}

// `PROGRAM check` tests the model's gradients. Any other command line is that of the shardwise program.
inline int run(Workload workload, int count, char** words) {
  const std::vector<std::string> arguments(words + 1, words + count);
  const Points train(0, 10'000);
  const Points held_out(10'000, 32);
  if (arguments == std::vector<std::string>{"check"}) {
    const std::vector<std::string> faults = check_gradients(workload.model, train);
    for (const std::string& fault : faults) std::cout << fault << "\n";
    std::cout << faults.size() << " wrong gradients\n";
    return faults.empty() ? 0 : 1;
  }
  workload.train = &train;
  workload.eval = &held_out;
  return Trainer().run(workload, arguments);
}

}  // namespace toy
