// The Llama family (Llama, Mistral, Qwen2, Qwen3), with transformers' tensor names and layouts: RMSNorm, RoPE,
// grouped-query attention (GQA) and a SwiGLU MLP.
#pragma once

#include <cstdint>
#include <string_view>
#include <vector>

#include "models/description.h"

namespace shardwise {

struct LlamaConfig {
  int64_t vocabulary = 0;
  int64_t context = 0;
  int64_t width = 0;
  int64_t inner_width = 0;
  int64_t heads = 0;
  int64_t key_heads = 0;
  int64_t head_size = 0;
  std::vector<int64_t> windows{};    // of sliding-window attention, for each block; 0 is none
  std::vector<float> frequencies{};  // of RoPE, for half a head
  Activation activation = Activation::silu;
  float norm_epsilon = 1e-6F;
  bool qkv_bias = false;
  bool projection_bias = false;
  bool mlp_bias = false;
  bool head_norms = false;  // QK-norm: an RMSNorm on each query and key head, before RoPE
  bool tied_head = false;
  int32_t padding_id = -1;  // its embedding gets no gradient from the look-up
  float attention_dropout = 0;
  float initial_deviation = 0.02F;
};

// Its inputs are "input_ids" and "targets", both int32.
Model make_llama(const LlamaConfig& config);

// `model_type` is llama, mistral, qwen2 or qwen3.
LlamaConfig read_llama_config(ConfigFile& file, std::string_view model_type);
ModelDescription describe_llama(ConfigFile& file);

}  // namespace shardwise
