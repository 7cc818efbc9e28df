#include "models/families/llama.h"

#include <algorithm>
#include <array>

#include "models/hf/rope_config.h"

namespace shardwise {
namespace {

// Which blocks have sliding-window attention.
enum class Windows : uint8_t { none, all_blocks, from_max_window_layers };

// How one model_type's config.json differs from the others'.
struct Variant {
  std::string_view model_type;
  DecoderFamily family;
  Windows windows = Windows::none;
  bool reads_attention_bias = false;
  bool reads_mlp_bias = false;
  bool qkv_bias = false;
  bool head_norms = false;
};

constexpr std::array variants{
    Variant{.model_type = "llama",
            .family =
                {.name = "Llama", .architecture = "LlamaForCausalLM", .even_heads = EvenHeads::always, .end_token = 2},
            .reads_attention_bias = true,
            .reads_mlp_bias = true},
    Variant{.model_type = "mistral",
            .family = {.name = "Mistral",
                       .architecture = "MistralForCausalLM",
                       .inner_width = 14336,
                       .key_heads = 8,
                       .context = 131072,
                       .end_token = 2},
            .windows = Windows::all_blocks},
    Variant{.model_type = "qwen2",
            .family = {.name = "Qwen2",
                       .architecture = "Qwen2ForCausalLM",
                       .vocabulary = 151936,
                       .inner_width = 22016,
                       .key_heads = 32,
                       .context = 32768},
            .windows = Windows::from_max_window_layers,
            .qkv_bias = true},
    Variant{.model_type = "qwen3",
            .family = {.name = "Qwen3",
                       .architecture = "Qwen3ForCausalLM",
                       .vocabulary = 151936,
                       .inner_width = 22016,
                       .key_heads = 32,
                       .head_size = 128,
                       .context = 32768,
                       .even_heads = EvenHeads::never},
            .windows = Windows::from_max_window_layers,
            .reads_attention_bias = true,
            .head_norms = true},
};

const Variant& variant_of(std::string_view model_type) {
  return *std::ranges::find(variants, model_type, &Variant::model_type);
}

void read_windows(ConfigFile& file, Windows kind, std::vector<int64_t>& windows) {
  const bool by_block = kind == Windows::from_max_window_layers;
  if (by_block) file.allow({"sliding_window"});
  const bool slides = by_block ? file.flag("use_sliding_window", false) : kind == Windows::all_blocks;
  const int64_t window = slides ? read_sliding_window(file, 4096) : 0;
  const int64_t first = by_block ? file.integer("max_window_layers", 28, 0, 1 << 30) : 0;
  for (int64_t block = first; block < std::ssize(windows); ++block) windows[block] = window;
  read_layer_types(file, window, windows);
  if (!by_block && std::ranges::count(windows, window) < std::ssize(windows))
    file.reject("layer_types", "all blocks of this model_type are alike.");
}

}  // namespace

DecoderConfig read_llama_config(ConfigFile& file, std::string_view model_type) {
  const Variant& variant = variant_of(model_type);
  DecoderConfig config = read_decoder_config(file, variant.family);
  read_windows(file, variant.windows, config.windows);
  config.rotation = read_rotation(file, config.head_size, config.context);
  config.projection_bias = variant.reads_attention_bias && file.flag("attention_bias", false);
  config.qkv_bias = config.projection_bias || variant.qkv_bias;
  config.mlp_bias = variant.reads_mlp_bias && file.flag("mlp_bias", false);
  config.head_norms = variant.head_norms;
  return config;
}

ModelDescription describe_llama(ConfigFile& file) {
  const Variant& variant = variant_of(file.values().at("model_type").get<std::string>());
  const DecoderConfig config = read_llama_config(file, variant.model_type);
  return describe_decoder(file, variant.family, config, make_llama(config));
}

Value llama_attention(UnitGraph& g, const DecoderConfig& c, uint32_t index) {
  RopeOptions rope = c.rope();
  if (c.head_norms) rope.norms = {"self_attn.q_norm", "self_attn.k_norm", c.rms()};

  const Value x = g.input();
  Value h = g.linear(g.norm(x, "input_layernorm", c.rms()), c.qkv_projections(), {.bias = c.qkv_bias});
  if (c.without_rope.empty() || !c.without_rope[index]) h = g.rope(h, rope);
  h = g.attention(h, c.attention(index));
  return g.linear(h, {{"self_attn.o_proj", c.width}}, {.bias = c.projection_bias, .add = x, .scale = c.residual_scale});
}

Model make_llama(const DecoderConfig& c) {
  return make_decoder(c, c.rms(), [&](UnitGraph& g, uint32_t index) {
    const Value residual = llama_attention(g, c, index);
    g.finish(c.mlp(g, g.norm(residual, "post_attention_layernorm", c.rms()), residual));
  });
}

}  // namespace shardwise
