#include "models/families/gpt2.h"

#include <fmt/format.h>

#include <array>
#include <cmath>

#include "models/unit_graph.h"

namespace shardwise {
namespace {

void add_gpt2_block(Model& model, const Gpt2Config& c, uint32_t index) {
  UnitGraph g(model, block_traits(index), fmt::format("transformer.h.{}.", index), c.initial_deviation);
  const NormOptions norm{c.norm_epsilon};
  const double divisor = (c.scale_by_head_size ? std::sqrt(c.width / c.heads) : 1) * (c.scale_by_depth ? index + 1 : 1);
  // Layers that write to the residual stream start smaller, so that its variance does not grow with depth.
  const auto added_to = [&](Value stream, uint32_t site) {
    return LinearOptions{.add = stream,
                         .dropout = {c.residual_dropout, site},
                         .conv1d = true,
                         .deviation = c.initial_deviation / std::sqrt(2 * static_cast<float>(c.blocks))};
  };

  const Value x = g.input();
  Value h = g.linear(g.norm(x, "ln_1", norm), {{"attn.c_attn", 3 * c.width}}, {.conv1d = true});
  h = g.attention(h, {.heads = c.heads, .scale = 1 / divisor, .dropout = {c.attention_dropout, 3 * index + 1}});
  const Value residual = g.linear(h, {{"attn.c_proj", c.width}}, added_to(x, 3 * index + 2));
  h = g.linear(g.norm(residual, "ln_2", norm), {{"mlp.c_fc", c.inner_width}}, {.conv1d = true});
  g.finish(g.linear(g.activation(h, c.activation), {{"mlp.c_proj", c.width}}, added_to(residual, 3 * index + 3)));
}

// transformers takes the first key of each pair as another name for the second, and lets it win.
void refuse_aliases(const ConfigFile& file) {
  constexpr std::array<std::pair<const char*, const char*>, 4> aliases{{{"hidden_size", "n_embd"},
                                                                        {"num_hidden_layers", "n_layer"},
                                                                        {"num_attention_heads", "n_head"},
                                                                        {"max_position_embeddings", "n_positions"}}};
  for (const auto& [alias, key] : aliases) {
    if (file.given(alias) && file.values()[alias] != file.values()[key]) {
      file.reject(alias, fmt::format("GPT-2 calls that {}, which is {}. Set that key instead.", key,
                                     shown(file.values()[key])));
    }
  }
}

Gpt2Config read_gpt2_config(ConfigFile& file) {
  Gpt2Config config;
  config.vocabulary = file.integer("vocab_size", config.vocabulary, 1, 1 << 24);
  config.context = file.integer("n_positions", config.context, 1, 1 << 24);
  config.width = file.integer("n_embd", config.width, 1, 1 << 17);
  config.blocks = file.integer("n_layer", config.blocks, 1, 10'000);
  config.heads = file.integer("n_head", config.heads, 1, 1 << 17);
  refuse_aliases(file);
  file.check_divides("n_head", "n_embd");
  config.inner_width = file.given("n_inner") ? file.integer("n_inner", 0, 1, 1 << 20) : 4 * config.width;
  config.activation = read_activation(file, "activation_function", "gelu_new");
  config.norm_epsilon = static_cast<float>(file.number("layer_norm_epsilon", 1e-5, 0, 1e3));
  config.initial_deviation = static_cast<float>(file.number("initializer_range", 0.02, 0, 1e3));
  config.scale_by_head_size = file.flag("scale_attn_weights", true);
  config.scale_by_depth = file.flag("scale_attn_by_inverse_layer_idx", false);
  config.tied_head = file.flag("tie_word_embeddings", true);

  config.embedding_dropout = read_dropout(file, "embd_pdrop");
  config.attention_dropout = read_dropout(file, "attn_pdrop");
  config.residual_dropout = read_dropout(file, "resid_pdrop");

  refuse_changed_attention(file);
  file.allow({"n_inner", "n_ctx", "reorder_and_upcast_attn", "summary_activation", "summary_first_dropout",
              "summary_proj_to_labels", "summary_type", "summary_use_proj"});
  file.set("architectures", {"GPT2LMHeadModel"});
  return config;
}

}  // namespace

Model make_gpt2(const Gpt2Config& config) {
  Model model{.inputs = {{"input_ids"}, {"targets"}}};
  UnitGraph g(model, {.name = "embedding"}, "transformer.", config.initial_deviation);
  const Value sum = g.embedding({{"wte", config.vocabulary, "input_ids"}, {"wpe", config.context}}, config.width);
  g.finish(g.dropout(sum, {config.embedding_dropout, /*site=*/0}));
  for (uint32_t index = 0; index < config.blocks; ++index) add_gpt2_block(model, config, index);
  add_language_head(model, "transformer.ln_f", {config.norm_epsilon}, config.tied_head);
  return model;
}

ModelDescription describe_gpt2(ConfigFile& file) {
  const Gpt2Config config = read_gpt2_config(file);
  const Model model = make_gpt2(config);
  return {.model = model,
          .summary = summary_of("GPT-2", model, config.vocabulary),
          .vocabulary = config.vocabulary,
          .context = config.context,
          .end_token = read_end_token(file, config.vocabulary, 50256),
          .optional_prefix = "transformer.",
          .ignored_suffixes = {".attn.bias", ".attn.masked_bias"},
          .tied_head = config.tied_head ? std::optional(token_table) : std::nullopt};
}

}  // namespace shardwise
