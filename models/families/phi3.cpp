// Phi-3 and Phi-4: Llama whose files hold its projections fused, with partial RoPE and LongRoPE.
#include <algorithm>

#include "models/families/decoder.h"
#include "models/hf/rope_config.h"

namespace shardwise {

ModelDescription describe_phi3(ConfigFile& file) {
  constexpr DecoderFamily family{.name = "Phi-3",
                                 .architecture = "Phi3ForCausalLM",
                                 .vocabulary = 32064,
                                 .width = 3072,
                                 .inner_width = 8192,
                                 .context = 4096,
                                 .norm_epsilon = 1e-5,
                                 .end_token = 32000,
                                 .padding_id = 32000};
  DecoderConfig c = read_decoder_config(file, family);
  file.integer("original_max_position_embeddings", 4096, 2, 1 << 24);
  c.rotation = read_rotation(file, c.head_size, c.context, {.share = "partial_rotary_factor", .is_phi = true});
  std::ranges::fill(c.windows, read_sliding_window(file, 0));
  c.residual_dropout = static_cast<float>(file.number("resid_pdrop", 0, 0, 1));

  const auto write_block = [&](UnitGraph& g, uint32_t index) {
    const auto added_to = [&](Value stream, uint32_t which) {
      return LinearOptions{.bias = false, .add = stream, .dropout = c.residual_dropout_at(index, which)};
    };
    const Value x = g.input();
    Value h = g.norm(x, "input_layernorm", c.rms());
    h = g.linear(h, {{"self_attn.qkv_proj", (c.heads + 2 * c.key_heads) * c.head_size}}, {.bias = false});
    h = g.attention(g.rope(h, c.rope()), c.attention(index));
    const Value residual = g.linear(h, {{"self_attn.o_proj", c.width}}, added_to(x, 0));
    h = g.norm(residual, "post_attention_layernorm", c.rms());
    h = g.gate(g.linear(h, {{"mlp.gate_up_proj", 2 * c.inner_width}}, {.bias = false}), c.activation);
    g.finish(g.linear(h, {{"mlp.down_proj", c.width}}, added_to(residual, 1)));
  };
  return describe_decoder(file, family, c, make_decoder(c, c.rms(), write_block));
}

}  // namespace shardwise
