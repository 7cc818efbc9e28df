// OLMo 2: its norms follow attention and the MLP, and its QK-norm spans all heads.
#include "models/families/decoder.h"
#include "models/hf/rope_config.h"

namespace shardwise {

ModelDescription describe_olmo2(ConfigFile& file) {
  constexpr DecoderFamily family{.name = "OLMo 2",
                                 .architecture = "Olmo2ForCausalLM",
                                 .vocabulary = 50304,
                                 .norm_epsilon = 1e-5,
                                 .end_token = 50279,
                                 .padding_id = 1};
  DecoderConfig c = read_decoder_config(file, family);
  c.rotation = read_rotation(file, c.head_size, c.context);
  const bool bias = file.flag("attention_bias", false);
  RopeOptions rope = c.rope();
  rope.norms = {"self_attn.q_norm", "self_attn.k_norm", c.rms(), /*across_heads=*/true};

  const auto write_block = [&](UnitGraph& g, uint32_t index) {
    const Value x = g.input();
    Value h = g.attention(g.rope(g.linear(x, c.qkv_projections(), {.bias = bias}), rope), c.attention(index));
    h = g.linear(h, {{"self_attn.o_proj", c.width}}, {.bias = bias});
    const Value residual = g.add(x, g.norm(h, "post_attention_layernorm", c.rms()));
    h = g.gate(g.linear(residual, c.gate_and_up_projections(), {.bias = false}), c.activation);
    h = g.linear(h, {{"mlp.down_proj", c.width}}, {.bias = false});
    g.finish(g.add(residual, g.norm(h, "post_feedforward_layernorm", c.rms())));
  };
  return describe_decoder(file, family, c, make_decoder(c, c.rms(), write_block));
}

}  // namespace shardwise
