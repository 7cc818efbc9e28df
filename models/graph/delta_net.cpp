// The unit graph's layers of Gated DeltaNet. While text is generated they run on the CPU, and keep their state in plain
// memory.
#include <cmath>
#include <numeric>

#include "models/graph/parts.h"
#include "runtime/error.h"

namespace shardwise {
namespace {

template <class State>
State& state_of(const Layer::Call& call) {
  if (!call.state->has_value()) *call.state = State();
  return std::any_cast<State&>(*call.state);
}

// The weight is stored as PyTorch's Conv1d has it, and the kernels take its transpose.
class Convolution final : public Layer {
 public:
  Convolution(int64_t taps, float deviation) : taps_(taps), deviation_(deviation) {}

  Traits traits(const std::vector<ValueShape>& inputs) const override {
    const int64_t width = inputs[0].width;
    return {
        .output = inputs[0],
        .parameters = {{.name = "weight", .shape = {width, 1, taps_}, .deviation = deviation_}},
        .scratch = {{.width = width, .fixed_rows = taps_}, {.width = width, .type = DType::fp32, .fixed_rows = taps_}},
        .recomputed_from = Recompute::activation,
        .is_causal = true};
  }
  void forward(const Call& call) const override {
    if (call.state != nullptr) return go_on(call);
    call.pass.kernels.delta_net().convolve(call.output, call.inputs[0], taps_of(call), call.pass.batch.positions,
                                           /*backward=*/false);
  }
  void backward(const Call& call) const override {
    DeltaNetKernels& kernels = call.pass.kernels.delta_net();
    const Tensor& positions = call.pass.batch.positions;
    if (call.input_gradients[0])
      kernels.convolve(call.input_gradients[0], call.output_gradient, taps_of(call), positions, /*backward=*/true);
    if (!call.weight_gradients[0]) return;
    kernels.tap_gradient(call.scratch[1], call.output_gradient, call.inputs[0], positions);
    call.pass.kernels.transpose(call.weight_gradients[0], call.scratch[1], /*accumulate=*/true);
  }

 private:
  static Tensor taps_of(const Call& call) {
    call.pass.kernels.transpose(call.scratch[0], call.weights[0], /*accumulate=*/false);
    return call.scratch[0];
  }

  // The state is the latest inputs. They and the new ones are convolved as one row.
  void go_on(const Call& call) const {
    const Tensor& in = call.inputs[0];
    const int64_t row_bytes = in.columns * size_of(in.type);
    auto& inputs = state_of<std::vector<std::byte>>(call);
    inputs.insert(inputs.end(), in.data, in.data + in.bytes());
    const int64_t rows = std::ssize(inputs) / row_bytes;
    std::vector<std::byte> outputs(inputs.size());
    std::vector<int32_t> positions(rows);
    std::iota(positions.begin(), positions.end(), 0);
    const Tensor out = Tensor::dense(outputs.data(), in.type, rows, in.columns);
    call.pass.kernels.delta_net().convolve(out, Tensor::dense(inputs.data(), in.type, rows, in.columns), taps_of(call),
                                           Tensor::dense(positions.data(), DType::int32, rows, 1), /*backward=*/false);
    call.pass.kernels.convert(call.output, out.row_range(rows - in.rows, in.rows));
    inputs.erase(inputs.begin(), inputs.end() - std::min(rows, taps_ - 1) * row_bytes);
  }

  int64_t taps_;
  float deviation_;
};

class DeltaRuleLayer final : public Layer {
 public:
  explicit DeltaRuleLayer(const DeltaShape& shape) : shape_(shape) {}

  Traits traits(const std::vector<ValueShape>& inputs) const override {
    expect(
        inputs[0].width == 2 * shape_.key_width() + shape_.value_width() && inputs[1].width == 2 * shape_.value_heads,
        "the inputs of a delta rule do not divide into its heads");
    const auto log_of_rate = [](float uniform) { return std::log(0.01F + 15.99F * uniform); };
    const int64_t head_flops =
        2 * DeltaShape::chunk * (shape_.key_size + shape_.value_size) + 6 * shape_.key_size * shape_.value_size;
    Traits traits{.output = {shape_.value_width()},
                  .parameters = {{.name = "dt_bias", .shape = {shape_.value_heads}, .mean = 1},
                                 {.name = "A_log", .shape = {shape_.value_heads}, .from_uniform = log_of_rate}},
                  .saved = {{divide_up(state_rows() * shape_.value_size, DeltaShape::chunk), DType::fp32}},
                  .scratch = {{2 * shape_.value_heads, DType::fp32}},
                  // As in attention, the products within a chunk are causal, and count as half.
                  .flops_per_token = static_cast<double>(shape_.value_heads * head_flops),
                  .is_causal = true};
    if (shape_.group() > 1) traits.scratch.push_back({(shape_.group() - 1) * 2 * shape_.key_width()});
    return traits;
  }
  void forward(const Call& call) const override {
    Tensor carried;
    if (call.state != nullptr) {
      auto& state = state_of<std::vector<float>>(call);
      state.resize(state_rows() * shape_.value_size);
      carried = Tensor::dense(state.data(), DType::fp32, state_rows(), shape_.value_size);
    }
    call.pass.kernels.delta_net().delta_rule(call.output, rule_of(call), carried);
  }
  void backward(const Call& call) const override {
    LayerKernels& kernels = call.pass.kernels;
    const Tensor& of_qkv = call.input_gradients[0];
    const Tensor more_qk = of_qkv && shape_.group() > 1 ? call.scratch[1] : Tensor{};
    const GatePair terms(call.scratch[0]);
    kernels.delta_net().delta_rule_backward({of_qkv, more_qk, call.input_gradients[1], call.scratch[0]},
                                            call.output_gradient, rule_of(call));
    const int64_t width = 2 * shape_.key_width();
    for (int64_t first = 0; first < more_qk.columns; first += width)
      kernels.add(of_qkv.column_range(0, width), of_qkv.column_range(0, width), more_qk.column_range(first, width));
    if (call.weight_gradients[0]) kernels.add_column_sums(call.weight_gradients[0], terms.b);
    if (call.weight_gradients[1]) kernels.add_column_sums(call.weight_gradients[1], terms.a);
  }

 private:
  int64_t state_rows() const { return shape_.value_heads * shape_.key_size; }
  DeltaRule rule_of(const Call& call) const {
    const int64_t chunks = call.inputs[0].rows / DeltaShape::chunk;
    return {.shape = shape_,
            .row_offsets = call.pass.batch.row_offsets,
            .qkv = call.inputs[0],
            .gates = call.inputs[1],
            .a_log = call.weights[1],
            .dt_bias = call.weights[0],
            .states = call.saved[0].reshaped(chunks * state_rows(), shape_.value_size)};
  }

  DeltaShape shape_;
};

// Backward normalises again, so that only the two inputs are kept.
class GatedNorm final : public Layer {
 public:
  GatedNorm(int64_t heads, float epsilon) : heads_(heads), epsilon_(epsilon) {}

  // The scratch values are the norm's statistics, its result, the gradient of that, and an unwanted one of the gate.
  Traits traits(const std::vector<ValueShape>& inputs) const override {
    expect(inputs[0].width == inputs[1].width && inputs[0].width % heads_ == 0, "a gated norm's widths differ");
    const ValueShape heads{inputs[0].width / heads_, {}, heads_};
    return {.output = inputs[0],
            .parameters = {{.name = "weight", .shape = {heads.width}, .mean = 1}},
            .scratch = {{2, DType::fp32, heads_}, heads, heads, heads},
            .is_token_wise = true,
            .recomputed_from = Recompute::norms};
  }
  void forward(const Call& call) const override {
    call.pass.kernels.gate(by_head(call.output), normalized(call), Activation::silu);
  }
  void backward(const Call& call) const override {
    const Tensor& of_x = call.input_gradients[0];
    const Tensor& of_gate = call.input_gradients[1];
    call.pass.kernels.gate_backward({of_gate ? by_head(of_gate) : call.scratch[3], call.scratch[2]},
                                    by_head(call.output_gradient), normalized(call), Activation::silu);
    call.pass.kernels.layer_norm_backward(of_x ? by_head(of_x) : Tensor{}, {call.weight_gradients[0]}, call.scratch[2],
                                          by_head(call.inputs[0]), call.scratch[0], call.weights[0], {});
  }

 private:
  Tensor by_head(const Tensor& dense) const { return dense.reshaped(dense.rows * heads_, dense.columns / heads_); }
  GatePair normalized(const Call& call) const {
    call.pass.kernels.layer_norm(call.scratch[1], call.scratch[0], by_head(call.inputs[0]), {call.weights[0]},
                                 epsilon_);
    return {by_head(call.inputs[1]), call.scratch[1]};
  }

  int64_t heads_;
  float epsilon_;
};

}  // namespace

Value UnitGraph::convolution(Value x, const std::string& name, int64_t taps) {
  expect(parts_->width_of(x) > 0 && taps >= 1 && taps <= DeltaNetKernels::most_taps, "a convolution has too many taps");
  return layer(name, std::make_shared<Convolution>(taps, parts_->builder.deviation), {x});
}

Value UnitGraph::delta_rule(Value qkv, Value gates, const std::string& name, const DeltaShape& shape) {
  int64_t& largest = parts_->builder.unit.delta_head_size;
  largest = std::max({largest, shape.key_size, shape.value_size});
  expect(largest <= DeltaShape::largest_head && shape.value_heads % shape.key_heads == 0,
         "a delta rule's heads are too large, or do not form groups");
  return layer(name, std::make_shared<DeltaRuleLayer>(shape), {qkv, gates});
}

Value UnitGraph::gated_norm(Value x, Value gate, const std::string& name, int64_t heads, float epsilon) {
  return layer(name, std::make_shared<GatedNorm>(heads, epsilon), {x, gate});
}

}  // namespace shardwise
