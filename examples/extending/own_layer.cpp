// A layer that the graph lacks: the squared ReLU. It is made of shardwise's kernels, so it runs on a CPU and on a GPU,
// in any precision.
#include "toy_task.h"

using namespace shardwise;

namespace {

// relu(x) * x, which is the gate kernel applied to x | x.
class SquaredRelu final : public Layer {
 public:
  Traits traits(const std::vector<ValueShape>& inputs) const override {
    const ValueShape pair{.width = 2 * inputs[0].width};
    return {
        .output = inputs[0], .scratch = {pair, pair}, .is_token_wise = true, .recomputed_from = Recompute::activation};
  }

  void forward(const Call& call) const override {
    call.pass.kernels.gate(call.output, doubled(call), Activation::relu);
  }

  void backward(const Call& call) const override {
    const Tensor& both_gradients = call.scratch[1];
    call.pass.kernels.gate_backward(both_gradients, call.output_gradient, doubled(call), Activation::relu);
    call.pass.kernels.add(call.input_gradients[0], half(both_gradients, 0), half(both_gradients, 1));
  }

 private:
  static Tensor half(const Tensor& pair, int64_t which) {
    return pair.column_range(which * pair.columns / 2, pair.columns / 2);
  }
  static Tensor doubled(const Call& call) {
    for (const int64_t which : {0, 1}) call.pass.kernels.convert(half(call.scratch[0], which), call.inputs[0]);
    return call.scratch[0];
  }
};

Value squared_relu(UnitGraph& g, Value x) { return g.layer("relu2", std::make_shared<SquaredRelu>(), {x}); }

}  // namespace

int main(int count, char** words) {
  return toy::run({.name = "own_layer", .model = toy::with_classifier(toy::body(squared_relu))}, count, words);
}
