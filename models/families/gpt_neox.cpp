// GPT-NeoX and Pythia: LayerNorm, partial RoPE, an MLP without a gate, and attention beside the MLP.
#include <fmt/format.h>

#include "models/families/decoder.h"
#include "models/hf/rope_config.h"

namespace shardwise {

ModelDescription describe_gpt_neox(ConfigFile& file) {
  constexpr DecoderFamily family{.name = "GPT-NeoX",
                                 .architecture = "GPTNeoXForCausalLM",
                                 .vocabulary = 50432,
                                 .width = 6144,
                                 .inner_width = 24576,
                                 .blocks = 44,
                                 .heads = 64,
                                 .even_heads = EvenHeads::always,
                                 .activation = "gelu",
                                 .norm_epsilon_key = "layer_norm_eps",
                                 .norm_epsilon = 1e-5,
                                 .end_token = 2};
  DecoderConfig c = read_decoder_config(file, family);
  if (c.key_heads != c.heads) file.reject("num_key_value_heads", "GPT-NeoX has a key head for each query head.");
  if (c.head_size * c.heads != c.width) file.reject("head_dim", "in GPT-NeoX it is hidden_size over the heads.");
  c.rotation = read_rotation(file, c.head_size, c.context,
                             {.theta = "rotary_emb_base", .share = "rotary_pct", .usual_share = 0.25});
  c.residual_dropout = static_cast<float>(file.number("hidden_dropout", 0, 0, 1));
  const bool bias = file.flag("attention_bias", true);
  const bool parallel = file.flag("use_parallel_residual", true);
  const NormOptions norm{c.norm_epsilon};
  const auto blocks = static_cast<uint32_t>(c.windows.size());

  Model model{.inputs = {{"input_ids"}, {"targets"}}};
  UnitGraph stem(model, {.name = "embedding"}, "gpt_neox.", c.initial_deviation);
  stem.finish(stem.dropout(stem.embedding({{"embed_in", c.vocabulary, "input_ids"}}, c.width),
                           c.residual_dropout_at(blocks, 0)));
  for (uint32_t index = 0; index < blocks; ++index) {
    UnitGraph g(model, block_traits(index), fmt::format("gpt_neox.layers.{}.", index), c.initial_deviation);
    const Value x = g.input();
    Value h =
        g.linear(g.norm(x, "input_layernorm", norm), {{"attention.query_key_value", 3 * c.width}}, {.bias = bias});
    h = g.attention(g.rope(g.deinterleave(h, c.heads), c.rope()), c.attention(index));
    const Value residual = g.linear(h, {{"attention.dense", c.width}},
                                    {.bias = bias, .add = x, .dropout = c.residual_dropout_at(index, 0)});
    h = g.norm(parallel ? x : residual, "post_attention_layernorm", norm);
    h = g.activation(g.linear(h, {{"mlp.dense_h_to_4h", c.inner_width}}), c.activation);
    g.finish(
        g.linear(h, {{"mlp.dense_4h_to_h", c.width}}, {.add = residual, .dropout = c.residual_dropout_at(index, 1)}));
  }
  add_language_head(model, "gpt_neox.final_layer_norm", norm, c.tied_head);

  ModelDescription description = describe_decoder(file, family, c, model);
  description.optional_prefix = "gpt_neox.";
  description.ignored_suffixes.insert(description.ignored_suffixes.end(),
                                      {".attention.bias", ".attention.masked_bias"});
  description.stored_head_name = "embed_out.weight";
  return description;
}

}  // namespace shardwise
