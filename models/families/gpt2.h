// GPT-2 as a language model, with transformers' tensor names and layouts.
#pragma once

#include <cstdint>

#include "models/description.h"

namespace shardwise {

struct Gpt2Config {
  int64_t vocabulary = 50257;
  int64_t context = 1024;
  int64_t width = 768;
  int64_t inner_width = 3072;
  int64_t blocks = 12;
  int64_t heads = 12;
  Activation activation = Activation::gelu_tanh;
  float norm_epsilon = 1e-5F;
  bool scale_by_head_size = true;
  bool scale_by_depth = false;
  bool tied_head = true;
  float embedding_dropout = 0;
  float attention_dropout = 0;
  float residual_dropout = 0;
  float initial_deviation = 0.02F;
};

// Its inputs are "input_ids" and "targets", both int32.
Model make_gpt2(const Gpt2Config& config);

ModelDescription describe_gpt2(ConfigFile& file);

}  // namespace shardwise
