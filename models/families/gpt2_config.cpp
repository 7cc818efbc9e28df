#include "models/families/gpt2_config.h"

#include <fmt/format.h>

#include <array>

namespace shardwise {
namespace {

// transformers takes these for the keys beside them, and lets them win.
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

}  // namespace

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

}  // namespace shardwise
