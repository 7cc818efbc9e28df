#include "models/families/decoder.h"

#include <fmt/format.h>

namespace shardwise {
namespace {

// In a model that also reads images.
constexpr const char* text_model_prefix = "model.language_model.";

void read_heads(ConfigFile& file, const DecoderFamily& family, DecoderConfig& config) {
  config.heads = file.integer("num_attention_heads", family.heads, 1, 1 << 14);
  const bool null = file.values().contains("num_key_value_heads") || family.key_heads == 0;
  config.key_heads = file.integer("num_key_value_heads", null ? config.heads : family.key_heads, 1, 1 << 14);
  if (config.heads % config.key_heads != 0) {
    file.reject("num_key_value_heads", fmt::format("it must divide num_attention_heads, which is {}.", config.heads));
  }
  const bool must_divide = family.even_heads == EvenHeads::always ||
                           (family.even_heads == EvenHeads::without_head_dim && !file.given("head_dim"));
  if (must_divide && config.width % config.heads != 0) {
    file.reject("num_attention_heads", fmt::format("it must divide hidden_size, which is {}.", config.width));
  }
  const int64_t usual_size = family.head_size > 0 ? family.head_size : config.width / config.heads;
  config.head_size = file.integer("head_dim", usual_size, 2, 2 * Rope::most_frequencies);
  if (config.head_size % 2 != 0) file.reject("head_dim", "RoPE needs an even number.");
}

int32_t read_padding_id(ConfigFile& file, const DecoderFamily& family, int64_t vocabulary) {
  constexpr const char* key = "pad_token_id";
  // The family's default is of its own tokenizer, and so means nothing in a fresh model.
  if (family.padding_id && !file.values().contains(key))
    file.set(key, !file.fresh() && *family.padding_id < vocabulary ? Json(*family.padding_id) : Json());
  if (!file.given(key)) return -1;
  // PyTorch counts a negative id from the end.
  return static_cast<int32_t>((file.integer(key, 0, -vocabulary, vocabulary - 1) + vocabulary) % vocabulary);
}

}  // namespace

std::vector<Parameter::Part> DecoderConfig::qkv_projections() const {
  const int64_t keys = key_heads * head_size;
  return {{"self_attn.q_proj", heads * head_size}, {"self_attn.k_proj", keys}, {"self_attn.v_proj", keys}};
}

std::vector<Parameter::Part> DecoderConfig::gate_and_up_projections() const {
  return {{"mlp.gate_proj", inner_width}, {"mlp.up_proj", inner_width}};
}

Value DecoderConfig::mlp(UnitGraph& g, Value x, Value added) const {
  const Value inner = g.gate(g.linear(x, gate_and_up_projections(), {.bias = mlp_bias}), activation);
  return g.linear(inner, {{"mlp.down_proj", width}}, {.bias = mlp_bias, .add = added, .scale = residual_scale});
}

AttentionOptions DecoderConfig::attention(uint32_t block) const {
  return {.heads = heads,
          .key_heads = key_heads,
          .scale = attention_scale,
          .window = windows[block],
          .dropout = {attention_dropout, block}};
}

DecoderConfig read_decoder_config(ConfigFile& file, const DecoderFamily& family) {
  DecoderConfig config;
  if (file.is_section()) config.prefix = text_model_prefix;
  config.vocabulary = file.integer("vocab_size", family.vocabulary, 1, 1 << 24);
  config.width = file.integer("hidden_size", family.width, 1, 1 << 17);
  if (family.inner_width > 0) config.inner_width = file.integer("intermediate_size", family.inner_width, 1, 1 << 20);
  config.context = file.integer("max_position_embeddings", family.context, 1, 1 << 24);
  read_heads(file, family, config);
  config.windows.resize(file.integer("num_hidden_layers", family.blocks, 1, 10'000));
  if (file.given("is_causal") && file.values()["is_causal"] != true)
    file.reject("is_causal", "attention here is causal.");
  file.allow({"pretraining_tp"});  // it only splits the same matrix multiplications

  config.activation = read_activation(file, family.activation_key, family.activation);
  config.norm_epsilon = static_cast<float>(file.number(family.norm_epsilon_key, family.norm_epsilon, 0, 1e3));
  config.initial_deviation = static_cast<float>(file.number("initializer_range", 0.02, 0, 1e3));
  config.attention_dropout = static_cast<float>(file.number("attention_dropout", 0, 0, 1));
  config.tied_head = file.flag("tie_word_embeddings", family.tied_head);
  config.padding_id = read_padding_id(file, family, config.vocabulary);
  return config;
}

int64_t read_sliding_window(ConfigFile& file, int64_t fallback) {
  constexpr const char* key = "sliding_window";
  file.allow({key});
  if (!file.given(key) && (file.values().contains(key) || fallback == 0)) return 0;
  return file.integer(key, fallback, 1, 1 << 30);
}

void read_layer_types(ConfigFile& file, int64_t window, std::vector<int64_t>& windows) {
  constexpr const char* key = "layer_types";
  file.allow({key});
  if (!file.given(key)) return;
  const Json& types = file.values()[key];
  if (!types.is_array() || types.size() != windows.size())
    file.reject(key, fmt::format("it must be null, or name each of the {} blocks' attention.", windows.size()));
  for (size_t block = 0; block < windows.size(); ++block) {
    const bool slides = types[block] == "sliding_attention";
    if (!slides && types[block] != "full_attention")
      file.reject(key, "shardwise has only full_attention and sliding_attention.");
    if (slides && window == 0) file.reject(key, "this model has no sliding_window in use.");
    windows[block] = slides ? window : 0;
  }
}

ExpertOptions read_expert_options(ConfigFile& file, const DecoderConfig& config, ExpertOptions options) {
  // transformers 5 saves Qwen3's number under the second name, and other programs read the first.
  constexpr const char* key = "num_experts";
  constexpr const char* other_key = "num_local_experts";
  const bool takes_other = file.given(other_key) && !file.overridden(key);
  options.experts = file.integer(takes_other ? other_key : key, options.experts, 1, ExpertKernels::most_experts);
  if (file.overridden(other_key) && file.values()[other_key] != options.experts)
    file.reject(other_key, fmt::format("{} is {}. Keep one.", key, options.experts));
  if (file.given(other_key)) file.set(other_key, options.experts);
  file.set(key, options.experts);
  file.allow({key, other_key});
  options.chosen = file.integer("num_experts_per_tok", 8, 1, options.experts);
  options.inner_width = file.integer("moe_intermediate_size", options.inner_width, 1, 1 << 16);
  options.activation = config.activation;
  constexpr const char* weight_key = "router_aux_loss_coef";
  const double weight = file.number(weight_key, 0.001, 0, 1e3);
  if (file.flag("output_router_logits", false)) {
    options.balance_weight = weight;
  } else if (file.overridden(weight_key) && weight > 0 && !file.overridden("output_router_logits")) {
    file.reject(weight_key, "the load-balancing loss is off. Set output_router_logits to true beside it.");
  }
  return options;
}

ModelDescription with_experts(ModelDescription description, const ExpertOptions& options) {
  description.summary += fmt::format(", {} of {} experts for a token", options.chosen, options.experts);
  return description;
}

Model make_decoder(const DecoderConfig& config, const NormOptions& final_norm, const BlockWriter& write_block) {
  Model model{.inputs = {{"input_ids"}, {"targets"}}};
  UnitGraph g(model, {.name = "embedding"}, config.prefix, config.initial_deviation);
  const Value tokens = g.embedding({{"embed_tokens", config.vocabulary, "input_ids", config.padding_id}}, config.width);
  g.finish(g.scale(tokens, config.embedding_scale));
  for (uint32_t index = 0; index < config.windows.size(); ++index) {
    UnitGraph block(model, block_traits(index), fmt::format("{}layers.{}.", config.prefix, index),
                    config.initial_deviation);
    write_block(block, index);
  }
  add_language_head(model, config.prefix + "norm", final_norm, config.tied_head, config.logits);
  return model;
}

ModelDescription describe_decoder(ConfigFile& file, const DecoderFamily& family, const DecoderConfig& config,
                                  const Model& model) {
  if (!file.is_section()) file.set("architectures", {family.architecture});
  // A fresh model's default lies beyond any vocabulary, since transformers' 2 would be the id of a byte.
  const std::optional<int> end_token = file.fresh() ? 1 << 24 : family.end_token;
  return {.model = model,
          .summary = summary_of(family.name, model, config.vocabulary),
          .vocabulary = config.vocabulary,
          .context = config.context,
          .end_token = read_end_token(file, config.vocabulary, end_token ? Json(*end_token) : Json()),
          .optional_prefix = config.prefix,
          .ignored_suffixes = {"rotary_emb.inv_freq"},
          .tied_head = config.tied_head ? std::optional(token_table) : std::nullopt};
}

}  // namespace shardwise
