// The Llama family (Llama, Mistral, Qwen2, Qwen3), with transformers' tensor names and layouts: RMSNorm, RoPE,
// grouped-query attention (GQA) and a SwiGLU MLP.
#pragma once

#include <string_view>

#include "models/families/decoder.h"

namespace shardwise {

// The first half of a block. It returns the residual stream.
Value llama_attention(UnitGraph& g, const DecoderConfig& c, uint32_t index);
Model make_llama(const DecoderConfig& c);

// `model_type` is llama, mistral, qwen2 or qwen3.
DecoderConfig read_llama_config(ConfigFile& file, std::string_view model_type);
ModelDescription describe_llama(ConfigFile& file);

}  // namespace shardwise
