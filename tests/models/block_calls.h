// Lists the kernel calls and the memory of each unit's passes, without running anything.
#pragma once

#include <fmt/format.h>

#include <map>

#include "models/families/bert.h"
#include "models/families/gpt2.h"
#include "models/families/llama.h"
#include "runtime/io/json.h"

namespace shardwise {

// It notes each call with all that decides its result, other than addresses.
class CallRecorder final : public LayerKernels {
 public:
  std::vector<std::string> calls;

  void zero(const Tensor& tensor) override { note("zero", {tensor}); }
  void convert(const Tensor& to, const Tensor& from) override { note("convert", {to, from}); }
  void matmul(const Tensor& out, const Tensor& a, const Tensor& b, const Product& p) override {
    note(fmt::format("matmul {:d}{:d}{:d}", p.transpose_a, p.transpose_b, p.accumulate),
         {out, a, b, p.bias, p.residual});
  }
  void add_column_sums(const Tensor& sums, const Tensor& matrix) override { note("column_sums", {sums, matrix}); }
  void embed(const Tensor& out, const Tensor& table, const Tensor& ids, bool accumulate) override {
    note(fmt::format("embed {:d}", accumulate), {out, table, ids});
  }
  void embed_backward(const Tensor& table, const Tensor& ids, const Tensor& out, int32_t skipped) override {
    note(fmt::format("embed_backward {}", skipped), {table, ids, out});
  }
  void layer_norm(const Tensor& out, const Tensor& statistics, const Tensor& in, const Norm& norm,
                  float epsilon) override {
    note(fmt::format("norm {}", epsilon), {out, statistics, in, norm.weight, norm.bias});
  }
  void layer_norm_backward(const Tensor& dx, const Norm& gradients, const Tensor& dy, const Tensor& in,
                           const Tensor& statistics, const Tensor& weight, const Tensor& residual) override {
    note("norm_backward", {dx, gradients.weight, gradients.bias, dy, in, statistics, weight, residual});
  }
  void activate(const Tensor& out, const Tensor& in, Activation f) override { note(with("activate", f), {out, in}); }
  void activate_backward(const Tensor& gradient, const Tensor& in, Activation f, const Tensor& out) override {
    note(with("activate_backward", f), {gradient, in, out});
  }
  void gate(const Tensor& out, const Tensor& in, Activation f) override { note(with("gate", f), {out, in}); }
  void gate_backward(const Tensor& dx, const Tensor& dy, const Tensor& in, Activation f, const Tensor& out) override {
    note(with("gate_backward", f), {dx, dy, in, out});
  }
  void rotate(const Tensor& out, const Tensor& in, const Rope& rope, bool backward) override {
    note(fmt::format("rotate {} {:d}", rope.frequencies.size(), backward), {out, in});
  }
  void dropout_add(const Tensor& out, const Tensor& in, const Tensor& residual, const Dropout& dropout) override {
    note(with("dropout_add", dropout), {out, in, residual});
  }
  void attend(const Tensor& out, const Tensor& log_sums, const Tensor& qkv, const Attention& attention) override {
    note(with("attend", attention), {out, log_sums, qkv});
  }
  void attend_backward(const Tensor& dqkv, const Tensor& dy, const Tensor& out, const Tensor& log_sums,
                       const Tensor& qkv, const Attention& attention) override {
    note(with("attend_backward", attention), {dqkv, dy, out, log_sums, qkv});
  }
  void cross_entropy(const Tensor& losses, const Tensor& gradient, const Tensor& logits, const Tensor& targets,
                     float /*weight*/) override {
    note("cross_entropy", {losses, gradient, logits, targets});
  }
  void add_sum(ExactSum* /*total*/, const Tensor& values) override { note("add_sum", {values}); }

 private:
  static std::string with(const char* name, Activation f) { return fmt::format("{} {}", name, static_cast<int>(f)); }
  static std::string with(const char* name, const Dropout& d) {
    return fmt::format("{} {}@{}", name, d.probability, d.site);
  }
  static std::string with(const char* name, const Attention& a) {
    return fmt::format("{} {}/{} {} {} {:d}", with(name, a.dropout), a.heads, a.group, a.scale, a.window, a.causal);
  }
  void note(std::string call, std::initializer_list<Tensor> tensors) {
    for (const Tensor& tensor : tensors) call += tensor ? fmt::format(" {}x{}", tensor.rows, tensor.columns) : " -";
    calls.push_back(std::move(call));
  }
};

inline Json record_pass(const Model& model, const Unit& unit, Phase phase, Recompute level) {
  constexpr int64_t tokens = 256;
  std::vector<std::byte> memory(8 << 20);
  const auto tensor = [&](int64_t rows, int64_t columns, size_t offset = 0) {
    return Tensor::dense(&memory[offset], DType::bf16, rows, columns);
  };
  Storage sizes{phase, level, DType::bf16, tokens};
  unit.lay_out(sizes);

  CallRecorder recorder;
  const Tensor half = tensor(1, 2 << 20);
  Pass pass{recorder, {}, {phase, level, DType::bf16, tokens, Carver(half), Carver(tensor(1, 2 << 20, 4 << 20))}};
  for (const Input& input : model.inputs)
    pass.batch.inputs.tensors.emplace_back(input.name, tensor(tokens, input.columns));
  pass.batch.positions = tensor(tokens, 1);
  const std::array<int32_t, 2> one_row{0, tokens};
  pass.batch.row_offsets = one_row;
  for (const int index : unit.traits().parameters) {
    const Parameter& parameter = model.parameters[index];
    pass.weights.push_back(tensor(parameter.elements() / parameter.shape.back(), parameter.shape.back()));
  }
  pass.gradients = pass.weights;
  pass.unwritten.assign(pass.weights.size(), unit.traits().overwrites_gradients);
  const int64_t width = unit.traits().output_width;
  pass.input = tensor(tokens, width, 1);
  (phase == Phase::backward ? pass.output_gradient : pass.output) = tensor(tokens, width, 2);
  if (phase == Phase::backward) pass.input_gradient = tensor(tokens, width, 3);
  phase == Phase::backward ? unit.backward(pass) : unit.forward(pass);
  return {{"calls", recorder.calls},
          {"saved", sizes.saved.used()},
          {"scratch", sizes.scratch.used()},
          {"flops", unit.flops_per_token(phase, level, 128)}};
}

// The embedding and the second block of each family, in every phase and at every level.
inline Json record_families() {
  std::map<std::string, Model> models;
  for (const float p : {0.0F, 0.125F}) {
    const std::string suffix = p > 0 ? " with dropout" : "";
    models["GPT-2" + suffix] = make_gpt2({.vocabulary = 50,
                                          .context = 256,
                                          .width = 64,
                                          .inner_width = 256,
                                          .blocks = 2,
                                          .heads = 4,
                                          .scale_by_depth = p > 0,
                                          .embedding_dropout = p,
                                          .attention_dropout = p,
                                          .residual_dropout = p});
    models["BERT" + suffix] = make_bert({.vocabulary = 50,
                                         .context = 256,
                                         .width = 64,
                                         .inner_width = 256,
                                         .blocks = 2,
                                         .heads = 4,
                                         .attention_dropout = p,
                                         .hidden_dropout = p});
    DecoderConfig llama{.vocabulary = 50,
                        .width = 64,
                        .inner_width = 176,
                        .heads = 4,
                        .key_heads = 2,
                        .head_size = 16,
                        .windows = {0, p > 0 ? 32 : 0},
                        .rotation = {std::vector(8, 0.5F)},
                        .attention_dropout = p};
    models["Llama" + suffix] = make_llama(llama);
    llama.head_size = 32;
    llama.rotation.frequencies.resize(16);
    llama.head_norms = llama.qkv_bias = llama.projection_bias = llama.mlp_bias = true;
    if (p > 0) models["Qwen3 with biases" + suffix] = make_llama(llama);
  }
  Json passes;
  for (const auto& [name, model] : models) {
    for (const auto& [phase, phase_name] :
         {std::pair{Phase::evaluate, "evaluate"}, {Phase::forward, "forward"}, {Phase::backward, "backward"}}) {
      passes[fmt::format("{}, embedding, {}", name, phase_name)] =
          record_pass(model, *model.units[0], phase, Recompute::none);
      for (int level = 0; level <= (phase == Phase::evaluate ? 0 : 4); ++level) {
        passes[fmt::format("{}, block, {} at level {}", name, phase_name, level)] =
            record_pass(model, *model.units[2], phase, static_cast<Recompute>(level));
      }
    }
  }
  return passes;
}

}  // namespace shardwise
