#include "models/families/llama.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>

#include "models/hf/rope_config.h"
#include "models/unit_graph.h"

namespace shardwise {
namespace {

void add_llama_block(Model& model, const LlamaConfig& c, uint32_t index) {
  UnitGraph g(model, block_traits(index), fmt::format("model.layers.{}.", index), c.initial_deviation);
  const NormOptions rms{c.norm_epsilon, /*rms=*/true};
  const int64_t queries = c.heads * c.head_size;
  const int64_t keys = c.key_heads * c.head_size;
  RopeOptions rope{c.heads, c.key_heads, c.frequencies};
  if (c.head_norms) rope.norms = {"self_attn.q_norm", "self_attn.k_norm", rms};

  const Value x = g.input();
  Value h = g.norm(x, "input_layernorm", rms);
  h = g.linear(h, {{"self_attn.q_proj", queries}, {"self_attn.k_proj", keys}, {"self_attn.v_proj", keys}},
               {.bias = c.qkv_bias});
  h = g.attention(g.rope(h, rope), {.heads = c.heads,
                                    .key_heads = c.key_heads,
                                    .window = c.windows[index],
                                    .dropout = {c.attention_dropout, index}});
  const Value residual = g.linear(h, {{"self_attn.o_proj", c.width}}, {.bias = c.projection_bias, .add = x});
  h = g.norm(residual, "post_attention_layernorm", rms);
  h = g.linear(h, {{"mlp.gate_proj", c.inner_width}, {"mlp.up_proj", c.inner_width}}, {.bias = c.mlp_bias});
  g.finish(g.linear(g.gate(h, c.activation), {{"mlp.down_proj", c.width}}, {.bias = c.mlp_bias, .add = residual}));
}

// Which blocks have sliding-window attention.
enum class Windows : uint8_t { none, all_blocks, from_max_window_layers };
// Whether hidden_size must be a multiple of the number of heads.
enum class EvenHeads : uint8_t { always, without_head_dim, never };

// How one model_type's config.json differs from the others'. The numbers are transformers' defaults.
struct Variant {
  std::string_view model_type;
  const char* name;
  int64_t vocabulary, inner_width, context;
  int64_t key_heads = 0;  // 0: as many as query heads
  int64_t head_size = 0;  // 0: hidden_size over the heads
  std::optional<int> end_token{};
  Windows windows = Windows::none;
  EvenHeads even_heads = EvenHeads::without_head_dim;
  bool reads_attention_bias = false;
  bool reads_mlp_bias = false;
  bool qkv_bias = false;
  bool head_norms = false;
};

constexpr std::array variants{
    Variant{.model_type = "llama",
            .name = "Llama",
            .vocabulary = 32000,
            .inner_width = 11008,
            .context = 2048,
            .end_token = 2,
            .even_heads = EvenHeads::always,
            .reads_attention_bias = true,
            .reads_mlp_bias = true},
    Variant{.model_type = "mistral",
            .name = "Mistral",
            .vocabulary = 32000,
            .inner_width = 14336,
            .context = 131072,
            .key_heads = 8,
            .end_token = 2,
            .windows = Windows::all_blocks},
    Variant{.model_type = "qwen2",
            .name = "Qwen2",
            .vocabulary = 151936,
            .inner_width = 22016,
            .context = 32768,
            .key_heads = 32,
            .windows = Windows::from_max_window_layers,
            .qkv_bias = true},
    Variant{.model_type = "qwen3",
            .name = "Qwen3",
            .vocabulary = 151936,
            .inner_width = 22016,
            .context = 32768,
            .key_heads = 32,
            .head_size = 128,
            .windows = Windows::from_max_window_layers,
            .even_heads = EvenHeads::never,
            .reads_attention_bias = true,
            .head_norms = true},
};

const Variant& variant_of(std::string_view model_type) {
  return *std::ranges::find(variants, model_type, &Variant::model_type);
}

std::vector<int64_t> read_windows(ConfigFile& file, Windows kind, int64_t blocks) {
  const bool by_block = kind == Windows::from_max_window_layers;
  int64_t window = 0;
  if (kind != Windows::none) {
    file.allow({"sliding_window"});
    const bool wanted = !by_block || file.flag("use_sliding_window", false);
    const bool null = file.values().contains("sliding_window") && !file.given("sliding_window");
    if (wanted && !null) window = file.integer("sliding_window", 4096, 1, 1 << 30);
  }
  std::vector<int64_t> windows(blocks);
  const int64_t first = by_block ? file.integer("max_window_layers", 28, 0, 1 << 30) : 0;
  for (int64_t block = first; block < blocks; ++block) windows[block] = window;

  file.allow({"layer_types"});
  if (!file.given("layer_types")) return windows;
  const Json& types = file.values()["layer_types"];
  if (!types.is_array() || std::ssize(types) != blocks) {
    file.reject("layer_types", fmt::format("it must be null, or name each of the {} blocks' attention.", blocks));
  }
  for (int64_t block = 0; block < blocks; ++block) {
    const bool slides = types[block] == "sliding_attention";
    if (!slides && types[block] != "full_attention") {
      file.reject("layer_types", "shardwise has only full_attention and sliding_attention.");
    }
    if (slides && window == 0) file.reject("layer_types", "this model has no sliding_window in use.");
    if (!by_block && slides != (window > 0)) file.reject("layer_types", "all blocks of this model_type are alike.");
    windows[block] = slides ? window : 0;
  }
  return windows;
}

void read_heads(ConfigFile& file, const Variant& variant, LlamaConfig& config) {
  config.heads = file.integer("num_attention_heads", 32, 1, 1 << 14);
  const bool null = file.values().contains("num_key_value_heads") || variant.key_heads == 0;
  config.key_heads = file.integer("num_key_value_heads", null ? config.heads : variant.key_heads, 1, 1 << 14);
  if (config.heads % config.key_heads != 0) {
    file.reject("num_key_value_heads", fmt::format("it must divide num_attention_heads, which is {}.", config.heads));
  }
  const bool must_divide = variant.even_heads == EvenHeads::always ||
                           (variant.even_heads == EvenHeads::without_head_dim && !file.given("head_dim"));
  if (must_divide && config.width % config.heads != 0) {
    file.reject("num_attention_heads", fmt::format("it must divide hidden_size, which is {}.", config.width));
  }
  const int64_t usual_size = variant.head_size > 0 ? variant.head_size : config.width / config.heads;
  config.head_size = file.integer("head_dim", usual_size, 2, 2 * Rope::most_frequencies);
  if (config.head_size % 2 != 0) file.reject("head_dim", "RoPE needs an even number.");
}

}  // namespace

LlamaConfig read_llama_config(ConfigFile& file, std::string_view model_type) {
  const Variant& variant = variant_of(model_type);
  LlamaConfig config;
  config.vocabulary = file.integer("vocab_size", variant.vocabulary, 1, 1 << 24);
  config.width = file.integer("hidden_size", 4096, 1, 1 << 17);
  config.inner_width = file.integer("intermediate_size", variant.inner_width, 1, 1 << 20);
  config.context = file.integer("max_position_embeddings", variant.context, 1, 1 << 24);
  read_heads(file, variant, config);
  config.windows = read_windows(file, variant.windows, file.integer("num_hidden_layers", 32, 1, 10'000));
  config.frequencies = read_rope_frequencies(file, config.head_size, config.context);
  if (file.given("is_causal") && file.values()["is_causal"] != true)
    file.reject("is_causal", "attention here is causal.");
  file.allow({"pretraining_tp"});  // it only splits the same matrix multiplications

  config.activation = read_activation(file, "hidden_act", "silu");
  config.norm_epsilon = static_cast<float>(file.number("rms_norm_eps", 1e-6, 0, 1e3));
  config.initial_deviation = static_cast<float>(file.number("initializer_range", 0.02, 0, 1e3));
  config.attention_dropout = static_cast<float>(file.number("attention_dropout", 0, 0, 1));
  config.tied_head = file.flag("tie_word_embeddings", false);
  config.projection_bias = variant.reads_attention_bias && file.flag("attention_bias", false);
  config.qkv_bias = config.projection_bias || variant.qkv_bias;
  config.mlp_bias = variant.reads_mlp_bias && file.flag("mlp_bias", false);
  config.head_norms = variant.head_norms;
  if (file.given("pad_token_id")) {
    // PyTorch counts a negative id from the end.
    const int64_t id = file.integer("pad_token_id", 0, -config.vocabulary, config.vocabulary - 1);
    config.padding_id = static_cast<int32_t>((id + config.vocabulary) % config.vocabulary);
  }
  return config;
}

ModelDescription describe_llama(ConfigFile& file) {
  const Variant& variant = variant_of(file.values().at("model_type").get<std::string>());
  const LlamaConfig config = read_llama_config(file, variant.model_type);
  file.set("architectures", {fmt::format("{}ForCausalLM", variant.name)});

  // A fresh model's default lies beyond any vocabulary, since transformers' 2 would be the id of a byte.
  const std::optional<int> end_token = file.fresh() ? 1 << 24 : variant.end_token;
  const Model model = make_llama(config);
  return {.model = model,
          .summary = summary_of(variant.name, model, config.vocabulary),
          .vocabulary = config.vocabulary,
          .context = config.context,
          .end_token = read_end_token(file, config.vocabulary, end_token ? Json(*end_token) : Json()),
          .optional_prefix = "model.",
          .ignored_suffixes = {"rotary_emb.inv_freq"},
          .tied_head = config.tied_head ? std::optional(token_table) : std::nullopt};
}

Model make_llama(const LlamaConfig& config) {
  Model model{.inputs = {{"input_ids"}, {"targets"}}};
  UnitGraph g(model, {.name = "embedding"}, "model.", config.initial_deviation);
  g.finish(g.embedding({{"embed_tokens", config.vocabulary, "input_ids", config.padding_id}}, config.width));
  for (uint32_t index = 0; index < config.windows.size(); ++index) add_llama_block(model, config, index);
  add_language_head(model, "model.norm", {config.norm_epsilon, /*rms=*/true}, config.tied_head);
  return model;
}

}  // namespace shardwise
