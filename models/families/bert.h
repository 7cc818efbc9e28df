// BERT for extractive question answering, with transformers' tensor names and layouts.
#pragma once

#include <cstdint>

#include "models/description.h"

namespace shardwise {

struct BertConfig {
  int64_t vocabulary = 30522;
  int64_t context = 512;
  int64_t token_types = 2;
  int64_t width = 768;
  int64_t inner_width = 3072;
  int64_t blocks = 12;
  int64_t heads = 12;
  Activation activation = Activation::gelu_erf;
  float norm_epsilon = 1e-12F;
  int32_t padding_id = 0;  // its embedding gets no gradient; -1 is none
  float attention_dropout = 0;
  float hidden_dropout = 0;
  float initial_deviation = 0.02F;
};

// Its inputs are "input_ids", "token_type_ids" and "answer", all int32. The last has two columns, and on a row's first
// token holds where the answer starts and ends, or no_target. It predicts each token's logits for those two.
Model make_bert(const BertConfig& config);

ModelDescription describe_bert(ConfigFile& file);

}  // namespace shardwise
