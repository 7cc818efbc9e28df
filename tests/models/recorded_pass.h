// Counts the kernel calls and the memory of each unit's passes, without running anything.
#pragma once

#include <fmt/format.h>

#include <map>

#include "models/families/bert.h"
#include "models/families/gpt2.h"
#include "models/families/llama.h"
#include "runtime/io/json.h"

namespace shardwise {

// It counts the matrix multiplications and the passes that only sum columns.
class CallCounter final : public LayerKernels {
 public:
  int products = 0;
  int column_sums = 0;

  using T = const Tensor&;
  void matmul(T, T, T, const MatmulOptions&) override { ++products; }
  void add_column_sums(T, T) override { ++column_sums; }
  void zero(T) override {}
  void convert(T, T) override {}
  void embed(T, T, T, bool) override {}
  void embed_backward(T, T, T, int32_t) override {}
  void layer_norm(T, T, T, const Norm&, float) override {}
  void layer_norm_backward(T, const Norm&, T, T, T, T, T, const NormColumnSums&) override {}
  void activate(T, T, Activation) override {}
  void activate_backward(T, T, Activation, T, T) override {}
  void dequantize(T, T) override {}
  void transpose(T, T, bool) override {}
  void gate(T, const GatePair&, Activation) override {}
  void gate_backward(const GatePair&, T, const GatePair&, Activation, T, T) override {}
  void rotate(T, T, const Rope&, bool) override {}
  void dropout_add(T, T, T, const Dropout&, T) override {}
  void attend(T, T, T, const Attention&) override {}
  void attend_backward(T, T, T, T, T, const Attention&, T) override {}
  void cross_entropy(T, T, T, T, float, T) override {}
  void sum_rows(T, T, const RowSums&) override {}
  void score_samples(const SampleScores&, const SampleLoss&) override {}
  void add_sum(ExactSum*, T) override {}
  ExpertKernels& experts() override { throw std::logic_error("no recorded model has experts"); }
  DeltaNetKernels& delta_net() override { throw std::logic_error("no recorded model has DeltaNet"); }
};

inline Json record_pass(const Model& model, const Unit& unit, Phase phase, Recompute level) {
  constexpr int64_t tokens = 256;
  std::vector<std::byte> memory(8 << 20);
  const auto tensor = [&](int64_t rows, int64_t columns, size_t offset = 0) {
    return Tensor::dense(&memory[offset], DType::bf16, rows, columns);
  };
  Storage sizes{phase, level, DType::bf16, tokens};
  unit.lay_out(sizes);

  CallCounter counter;
  const Tensor half = tensor(1, 2 << 20);
  Pass pass{counter, {}, {phase, level, DType::bf16, tokens, Carver(half), Carver(tensor(1, 2 << 20, 4 << 20))}};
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
  return {{"products", counter.products},
          {"column_sums", counter.column_sums},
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
