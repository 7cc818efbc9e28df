// Gemma 3 for text: norms both before and after attention and the MLP, and sliding windows with a RoPE of their own.
#include <cmath>

#include "models/families/decoder.h"
#include "models/hf/rope_config.h"

namespace shardwise {

ModelDescription describe_gemma3(ConfigFile& file) {
  constexpr DecoderFamily family{.name = "Gemma 3",
                                 .architecture = "Gemma3ForCausalLM",
                                 .vocabulary = 262208,
                                 .width = 2304,
                                 .inner_width = 9216,
                                 .blocks = 26,
                                 .heads = 8,
                                 .key_heads = 4,
                                 .head_size = 256,
                                 .context = 131072,
                                 .even_heads = EvenHeads::always,
                                 .activation_key = "hidden_activation",
                                 .activation = "gelu_pytorch_tanh",
                                 .tied_head = true,
                                 .end_token = 1,
                                 .padding_id = 0};
  DecoderConfig c = read_decoder_config(file, family);
  if (file.flag("use_bidirectional_attention", false))
    file.reject("use_bidirectional_attention", "attention here is causal.");
  const bool bias = file.flag("attention_bias", false);
  c.embedding_scale = std::sqrt(static_cast<float>(c.width));
  c.attention_scale = 1 / std::sqrt(file.get("query_pre_attn_scalar", rules::positive(1e30), 256).get<double>());
  c.logits.cap = file.find<float>("final_logit_softcapping", rules::positive(1e30)).value_or(0);
  if (file.is_section()) c.logits.cap = 0;  // as in transformers, where only the model for text applies it

  const int64_t window = read_sliding_window(file, 4096);
  const int64_t pattern = file.find<int64_t>("sliding_window_pattern", rules::whole(1, 1 << 30)).value_or(6);
  for (int64_t block = 0; block < std::ssize(c.windows); ++block)
    c.windows[block] = (block + 1) % pattern == 0 ? 0 : window;
  read_layer_types(file, window, c.windows);
  const Rotation global =
      read_rotation(file, c.head_size, c.context, {.usual_theta = 1e6, .layer_type = "full_attention"});
  const Rotation local =
      read_rotation(file, c.head_size, c.context,
                    {.theta = "rope_local_base_freq", .layer_type = "sliding_attention", .takes_scaling = false});

  const NormOptions norm{c.norm_epsilon, /*rms=*/true, /*offset=*/1};
  const auto write_block = [&](UnitGraph& g, uint32_t index) {
    const RopeOptions rope{
        c.heads, c.key_heads, c.windows[index] > 0 ? local : global, {{"self_attn.q_norm", "self_attn.k_norm", norm}}};
    const Value x = g.input();
    Value h = g.linear(g.norm(x, "input_layernorm", norm), c.qkv_projections(), {.bias = bias});
    h = g.linear(g.attention(g.rope(h, rope), c.attention(index)), {{"self_attn.o_proj", c.width}}, {.bias = bias});
    const Value residual = g.add(x, g.norm(h, "post_attention_layernorm", norm));
    h = g.linear(g.norm(residual, "pre_feedforward_layernorm", norm), c.gate_and_up_projections(), {.bias = false});
    h = g.linear(g.gate(h, c.activation), {{"mlp.down_proj", c.width}}, {.bias = false});
    g.finish(g.add(residual, g.norm(h, "post_feedforward_layernorm", norm)));
  };
  return describe_decoder(file, family, c, make_decoder(c, norm, write_block));
}

}  // namespace shardwise
