// Llama and its kin (Mistral, Qwen2, Qwen3) as language models, with transformers' tensor names and layouts.
#pragma once

#include <cstdint>
#include <vector>

#include "runtime/model.h"

namespace shardwise {

struct LlamaConfig {
  int64_t vocabulary = 0;
  int64_t width = 0;
  int64_t inner_width = 0;
  int64_t heads = 0;
  int64_t key_heads = 0;
  int64_t head_size = 0;
  std::vector<int64_t> windows{};    // one for each block; 0 is none
  std::vector<float> frequencies{};  // of rope, for half a head
  Activation activation = Activation::silu;
  float norm_epsilon = 1e-6F;
  bool qkv_bias = false;
  bool projection_bias = false;
  bool mlp_bias = false;
  bool head_norms = false;  // of each query and key head, before rope
  bool tied_head = false;
  int32_t padding_id = -1;  // its embedding gets no gradient from the look-up
  float attention_dropout = 0;
  float initial_deviation = 0.02F;
};

// Its inputs are "input_ids" and "targets", both int32.
Model make_llama(const LlamaConfig& config);

}  // namespace shardwise
