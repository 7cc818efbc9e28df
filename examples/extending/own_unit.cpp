// A whole unit by hand, for work that does not fit a graph: output = input + linear(gelu(input)).
#include "toy_task.h"

using namespace shardwise;

namespace {

class Residual final : public Unit {
 public:
  Residual(const Traits& traits, const Linear& linear) : Unit(traits), linear_(linear) {}

  void lay_out(Storage& storage) const override { carve(storage); }
  double flops_per_token(Phase phase, Recompute /*level*/, int64_t /*row_length*/) const override {
    return (phase == Phase::backward ? 4 : 2) * static_cast<double>(toy::width * toy::width);
  }

  void forward(Pass& pass) const override {
    const Tensor activated = carve(pass.storage);
    pass.kernels.activate(activated, pass.input, Activation::gelu_tanh);
    linear_.forward(pass, pass.output, activated, /*residual=*/pass.input);
  }

  void backward(Pass& pass) const override {
    const Tensor activated = carve(pass.storage);
    if (pass.storage.rebuilds(Recompute::activation))
      pass.kernels.activate(activated, pass.input, Activation::gelu_tanh);
    linear_.backward(pass, pass.input_gradient, pass.output_gradient, activated);  // it skips absent gradients
    if (!pass.input_gradient) return;
    pass.kernels.activate_backward(pass.input_gradient, pass.input, Activation::gelu_tanh);
    pass.kernels.add(pass.input_gradient, pass.input_gradient, pass.output_gradient);
  }

 private:
  // The same line sizes the memory and hands it out. The tensor is kept for backward, unless the level rebuilds it.
  static Tensor carve(Storage& s) { return s.home(Recompute::activation).take(s.type, s.tokens, toy::width); }

  Linear linear_;
};

}  // namespace

int main(int count, char** words) {
  Model model = toy::body();
  UnitBuilder unit{model,
                   {.name = "residual",
                    .output_width = toy::width,
                    .is_block = true,
                    .overwrites_gradients = true,
                    .skips_absent_gradients = true}};
  const Linear linear = unit.linear({{"residual", toy::width}}, toy::width);
  model.units.push_back(std::make_shared<Residual>(unit.unit, linear));
  return toy::run({.name = "own_unit", .model = toy::with_classifier(model)}, count, words);
}
