// Granite: Llama with a constant factor on its embedding, its attention scores, its residual branches and its logits.
#include "models/families/llama.h"
#include "models/hf/rope_config.h"

namespace shardwise {

ModelDescription describe_granite(ConfigFile& file) {
  constexpr DecoderFamily family{.name = "Granite", .architecture = "GraniteForCausalLM", .end_token = 2};
  const auto factor = [&](const char* key) { return file.get(key, rules::positive(1e30), 1.0).get<float>(); };
  DecoderConfig c = read_decoder_config(file, family);
  c.rotation = read_rotation(file, c.head_size, c.context);
  c.qkv_bias = c.projection_bias = file.flag("attention_bias", false);
  c.mlp_bias = file.flag("mlp_bias", false);
  c.embedding_scale = factor("embedding_multiplier");
  c.attention_scale = factor("attention_multiplier");
  c.residual_scale = factor("residual_multiplier");
  c.logits.scale = 1 / factor("logits_scaling");
  return describe_decoder(file, family, c, make_llama(c));
}

}  // namespace shardwise
