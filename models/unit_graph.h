// Builds a unit from its forward pass alone. Each call appends one layer and declares its parameters, and finish()
// derives the backward pass, the five recompute levels, the memory and the FLOPs.
//
// Every value is a [tokens, width] matrix, and nothing is broadcast. Fusions are asked for by argument, such as `.add`,
// and never found by matching patterns. A mistake in a graph throws std::logic_error.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "models/graph/linear.h"
#include "models/layers.h"

namespace shardwise {

struct EmbeddingTable {
  std::string name{};
  int64_t rows = 0;
  std::string ids{};        // the input that indexes it; if empty, the tokens' positions do
  int32_t padding_id = -1;  // this row starts as zeros, and the look-up gives it no gradient
};

struct NormOptions {
  float epsilon = 0;
  bool rms = false;  // RMSNorm, which has no bias; otherwise LayerNorm
};

// The result is add + dropout(x W + bias).
struct LinearOptions {
  bool bias = true;
  Value add{};
  DropoutSite dropout{};
  bool conv1d = false;               // W is stored [in, out], as GPT-2's Conv1D has it, and not [out, in]
  std::optional<float> deviation{};  // of fresh weights, in place of the graph's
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

// Rotary position embedding (RoPE) of the queries and keys in q | k | v.
struct RopeOptions {
  // Qwen3 normalises each head of q and of k first.
  struct HeadNorms {
    std::string query_name;
    std::string key_name;
    NormOptions options;
  };

  int64_t heads = 1;
  int64_t key_heads = heads;
  std::vector<float> frequencies{};  // for half a head
  std::optional<HeadNorms> norms{};
};

class UnitGraph {
 public:
  // Parameter names get the `prefix`, and fresh matrices are drawn with the `deviation`. finish() fills in the traits
  // other than `name` and `is_block`.
  UnitGraph(Model& model, Unit::Traits traits, std::string prefix, float deviation);

  // The output of the unit before.
  Value input();
  // The sum of a row from each table.
  Value embedding(const std::vector<EmbeddingTable>& tables, int64_t width);
  Value norm(Value x, const std::string& name, const NormOptions& options);
  // Several projections of x are one matrix multiplication, whose result has them side by side.
  Value linear(Value x, const std::vector<Parameter::Part>& projections, const LinearOptions& options = {});
  Value activation(Value x, Activation function);
  // f(a) * b, for x = a | b. With SiLU that is SwiGLU.
  Value gate(Value x, Activation function);
  // It works in place, and must directly follow the linear layer that makes qkv.
  Value rope(Value qkv, const RopeOptions& options);
  Value attention(Value qkv, const AttentionOptions& options);
  Value dropout(Value x, DropoutSite site);

  // Appends the unit to the model. `output` must come from the last layer.
  void finish(Value output);

 private:
  Value make(int64_t width, bool fp32 = false) { return list_.make({width, fp32}); }
  // The numbers of the parameters that have been declared since there were `first`.
  std::vector<size_t> parameters_since(size_t first) const;
  int64_t width_of(Value value) const { return list_.shapes.at(value.index).width; }

  UnitBuilder parameters_;
  LayerList list_;
  std::map<size_t, LinearLayer> linears_;  // by their places in the list
  std::vector<Value> activated_;           // the outputs of activation() and gate()
  bool has_embedding_ = false;
  bool backward_reads_weights_ = false;
};

// The traits of a model's block number `index`.
Unit::Traits block_traits(int64_t index);

// A language model's first parameter is its token embedding.
constexpr int token_table = 0;

// Appends a language model's last unit, which is written by hand: the final norm, the logits and the loss. If it is not
// `tied` to the token embedding, it gets a table lm_head.weight of the same shape.
void add_language_head(Model& model, const std::string& norm_name, const NormOptions& norm, bool tied);

}  // namespace shardwise
