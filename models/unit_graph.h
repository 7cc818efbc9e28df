// Builds a unit from its forward pass alone. Each call appends one layer and declares its parameters, and finish()
// derives the backward pass, the five recompute levels, the memory and the FLOPs.
//
// The values of the built-in layers are [tokens, width] matrices, and nothing is broadcast. Fusions are asked for by
// argument, such as `.add`, and never found by matching patterns. A mistake in a graph throws std::logic_error.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "models/layer.h"
#include "models/layers.h"

namespace shardwise {

// Names a tensor of one graph. It gets its memory when a pass is scheduled.
struct Value {
  int index = -1;

  // False for an optional value that was left out.
  explicit operator bool() const { return index >= 0; }
  bool operator==(const Value&) const = default;
};

// Each place in a model that drops needs a site of its own, since the mask follows from it.
struct DropoutSite {
  float probability = 0;
  uint32_t site = 0;

  Dropout in(const Pass& pass, float scale = 1) const {
    Dropout dropout = pass.dropout(probability, site);
    dropout.scale = scale;
    return dropout;
  }
};

struct EmbeddingTable {
  std::string name{};
  int64_t rows = 0;
  std::string ids{};        // the input that indexes it; if empty, the tokens' positions do
  int32_t padding_id = -1;  // this row starts as zeros, and the look-up gives it no gradient
};

struct NormOptions {
  float epsilon = 0;
  bool rms = false;  // RMSNorm, which has no bias; otherwise LayerNorm
  float offset = 0;  // it multiplies by weight + offset, as Gemma does with 1
};

// The result is add + scale * dropout(x W + bias).
struct LinearOptions {
  bool bias = true;
  Value add{};
  DropoutSite dropout{};
  bool conv1d = false;               // W is stored [in, out], as GPT-2's Conv1D has it, and not [out, in]
  std::optional<float> deviation{};  // of fresh weights, in place of the graph's
  float scale = 1;
  bool is_linear_module = true;  // If transformers has no nn.Linear for it, it takes no adapter and is never quantised.
};

// A mixture of experts (MoE), each of which is an MLP with a gate. The result is add + the sum of each token's chosen
// experts, weighted by the router's probabilities.
struct ExpertOptions {
  int64_t experts = 1;
  int64_t chosen = 1;  // by each token
  int64_t inner_width = 0;
  Activation activation = Activation::silu;
  bool normalizes = false;  // A token's weights are scaled to add up to 1.
  // The weight of the load-balancing loss, "aux_loss". Each row pools its choices over all the model's layers.
  std::optional<double> balance_weight{};
  int64_t layer = 0;  // among the model's `layers` of experts, which must all have the same number
  int64_t layers = 1;
  Value add{};
};

// Attention over a value that holds q | k | v. With fewer key heads than heads, it is grouped-query attention (GQA).
struct AttentionOptions {
  int64_t heads = 1;
  int64_t key_heads = heads;
  std::optional<double> scale{};  // of the scores; by default 1 / sqrt(head size)
  int64_t window = 0;             // of sliding-window attention; 0 is none
  bool causal = true;
  DropoutSite dropout{};
};

// The angles of rotary position embedding (RoPE).
struct Rotation {
  // A frequency for each pair of elements. If a head has more pairs than this, only its leading elements are rotated.
  std::vector<float> frequencies{};
  float scale = 1;  // of the rotated elements, as in YaRN and LongRoPE
  // LongRoPE: a row of more than `short_context` tokens gets these instead.
  std::vector<float> long_frequencies{};
  int64_t short_context = 0;
};

// QK-norm: a norm of each head of the queries and of the keys, as in Qwen3.
struct QkNorm {
  std::string query_name;
  std::string key_name;
  NormOptions options;
  bool across_heads = false;  // One norm spans all heads, as in OLMo 2.
};

// RoPE of the queries and keys in q | k | v.
struct RopeOptions {
  int64_t heads = 1;
  int64_t key_heads = heads;
  Rotation rotation{};
  std::optional<QkNorm> norms{};  // Fuses qk_norm() into the rotation, which saves a pass over q and k.
};

class UnitGraph {
 public:
  // Parameter names get the `prefix`, and fresh matrices are drawn with the `deviation`. finish() fills in the traits
  // other than `name` and `is_block`.
  UnitGraph(Model& model, Unit::Traits traits, std::string prefix, float deviation);
  UnitGraph(const UnitGraph&) = delete;
  UnitGraph& operator=(const UnitGraph&) = delete;
  ~UnitGraph();

  // The output of the unit before.
  Value input();
  // One of the model's inputs of floating-point numbers, in the model's type.
  Value data(const std::string& name);
  // The sum of a row from each table.
  Value embedding(const std::vector<EmbeddingTable>& tables, int64_t width);
  Value norm(Value x, const std::string& name, const NormOptions& options);
  // Several projections of x are one matrix multiplication, whose result has them side by side.
  Value linear(Value x, const std::vector<Parameter::Part>& projections, const LinearOptions& options = {});
  Value activation(Value x, Activation function);
  // f(a) * b, for x = a | b. With SiLU that is SwiGLU.
  Value gate(Value x, Activation function);
  // Turns q | k | v of one head after another, as GPT-NeoX has them, into q | k | v of all heads.
  Value deinterleave(Value by_head, int64_t heads);
  // qk_norm() and rope() work in place. They must directly follow the layer that makes qkv, which is linear() without
  // `.add`, deinterleave(), or the other of the two.
  Value qk_norm(Value qkv, int64_t heads, int64_t key_heads, const QkNorm& norm);
  Value rope(Value qkv, const RopeOptions& options);
  Value attention(Value qkv, const AttentionOptions& options);
  // For a `gated_queries` that has each head's query and then its gate, as in Qwen3.5. The first returns q | k | v, and
  // counts as the layer that makes it. The second multiplies attention's output by the sigmoid of the gates.
  Value join_queries(Value gated_queries, Value keys_and_values, int64_t heads);
  Value output_gate(Value attended, Value gated_queries, int64_t heads);

  // The parameters are NAME.gate.weight, NAME.experts.gate_up_proj and NAME.experts.down_proj. Runs report how evenly
  // the experts are used.
  Value experts(Value x, const std::string& name, const ExpertOptions& options);
  // Multiplies each row of x by that of `factors`, which has one column.
  Value scale_rows(Value x, Value factors);

  // The three parts of Gated DeltaNet. A causal convolution of each column, over a token and those just before it:
  Value convolution(Value x, const std::string& name, int64_t taps);
  // The rule of DeltaShape, for q | k | v and b | a. Its parameters are NAME.A_log and NAME.dt_bias.
  Value delta_rule(Value qkv, Value gates, const std::string& name, const DeltaShape& shape);
  // An RMSNorm of each head of x, times SiLU(gate).
  Value gated_norm(Value x, Value gate, const std::string& name, int64_t heads, float epsilon);

  Value dropout(Value x, DropoutSite site);
  Value add(Value a, Value b);
  // The factor is first rounded to the model's type, as transformers does with an embedding's.
  Value scale(Value x, float factor);
  // A layer of your own.
  Value layer(const std::string& name, std::shared_ptr<const Layer> own, const std::vector<Value>& inputs);

  // Appends the unit to the model. `output` must come from the last layer.
  void finish(Value output);

 private:
  struct Parts;
  std::unique_ptr<Parts> parts_;
};

// The traits of a model's block number `index`.
Unit::Traits block_traits(int64_t index);

// A language model's first parameter is its token embedding.
constexpr int token_table = 0;

// Ends a model with the objective of next-token prediction: the final norm, the logits and the loss. Unless the head is
// `tied` to the token embedding, it gets a table lm_head.weight of the same shape.
void add_language_head(Model& model, const std::string& norm_name, const NormOptions& norm, bool tied,
                       const LogitOptions& logits = {});

}  // namespace shardwise
