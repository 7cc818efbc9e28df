#include "models/families/llama_config.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <numbers>
#include <set>

namespace shardwise {
namespace {

struct Family {
  const char* name;
  int64_t vocabulary, inner_width, context;
  int64_t key_heads;  // 0: as many as query heads
};

Family family_of(const std::string& type) {
  if (type == "llama") return {"Llama", 32000, 11008, 2048, 0};
  if (type == "mistral") return {"Mistral", 32000, 14336, 131072, 8};
  return {type == "qwen2" ? "Qwen2" : "Qwen3", 151936, 22016, 32768, 32};
}

// transformers 4 has rope_theta and rope_scaling, and 5 has both in rope_parameters. An override replaces what the
// folder says in the other form; otherwise two forms must agree.
class RopeSettings {
 public:
  explicit RopeSettings(ConfigFile& file) : file_(file) {
    const Json theta = file.given("rope_theta") ? Json{{"rope_theta", file.values()["rope_theta"]}} : Json::object();
    for (const bool overrides : {false, true}) {
      for (const std::string key : {"rope_parameters", "rope_scaling", "rope_theta"}) {
        if (file.overridden(key) != overrides) continue;
        if (overrides && key != "rope_theta")
          std::erase_if(values_,
                        [](const auto& entry) { return entry.first != "rope_theta" && !entry.second.overrides; });
        if (file.given(key)) add(key, key == "rope_theta" ? theta : file.values()[key], overrides);
      }
    }
    file.allow({"rope_parameters", "rope_scaling", "rope_theta"});
  }

  // As transformers computes them, in fp32.
  std::vector<float> frequencies(int64_t head_size, int64_t context) {
    const Json type = take("rope_type", "default");
    if (type != "default" && type != "linear" && type != "llama3") {
      reject("rope_type", "shardwise has only the rope types default, linear and llama3.");
    }
    const auto theta = static_cast<float>(positive("rope_theta", 10000.0));
    if (take("partial_rotary_factor", 1.0) != 1.0) reject("partial_rotary_factor", "rope must turn whole heads.");
    used_.erase("partial_rotary_factor");
    std::vector<float> all(head_size / 2);
    for (size_t j = 0; j < all.size(); ++j) {
      all[j] = 1 / std::pow(theta, static_cast<float>(2 * j) / static_cast<float>(head_size));
    }
    if (type == "linear") {
      for (float& frequency : all) frequency /= static_cast<float>(positive("factor", nullptr));
    }
    if (type == "llama3") stretch_long_waves(all, context);
    for (const auto& [name, entry] : values_) {
      if (!used_.contains(name) && name != "partial_rotary_factor") {
        reject(name, fmt::format("the rope type {} has no {}.", shown(type), name));
      }
    }
    return all;
  }

  // Both forms, so that either version of transformers reads the result.
  void store() {
    file_.set("rope_parameters", used_);
    file_.set("rope_theta", used_["rope_theta"]);
    used_.erase("rope_theta");
    file_.set("rope_scaling", used_["rope_type"] == "default" ? Json() : used_);
  }

 private:
  struct Entry {
    Json value;
    std::string key;  // of the config
    bool overrides = false;
  };

  void add(const std::string& key, const Json& object, bool overrides) {
    if (!object.is_object()) file_.reject(key, "it must be an object or null.");
    for (const auto& item : object.items()) {
      if (item.value().is_null()) continue;
      const std::string name = item.key() == "type" ? "rope_type" : item.key();
      const auto earlier = values_.find(name);
      if (earlier != values_.end() && earlier->second.overrides == overrides && earlier->second.value != item.value()) {
        file_.reject(key,
                     fmt::format("{} makes {} {}. Keep one.", earlier->second.key, name, shown(earlier->second.value)));
      }
      values_[name] = {item.value(), key, overrides};
    }
  }

  Json take(const std::string& name, const Json& fallback) {
    return used_[name] = values_.contains(name) ? values_[name].value : fallback;
  }
  double positive(const std::string& name, const Json& fallback) {
    const Json value = take(name, fallback);
    if (!value.is_number() || value <= 0 || value > 1e30) reject(name, fmt::format("it needs a {} above 0.", name));
    return value;
  }
  [[noreturn]] void reject(const std::string& name, const std::string& rest) const {
    file_.reject(values_.at(values_.contains(name) ? name : "rope_type").key, rest);
  }

  void stretch_long_waves(std::vector<float>& frequencies, int64_t context) {
    const double factor = positive("factor", nullptr);
    const double low = positive("low_freq_factor", nullptr);
    const double high = positive("high_freq_factor", nullptr);
    const double original = positive("original_max_position_embeddings", context);
    if (high <= low) reject("high_freq_factor", "high_freq_factor must lie above low_freq_factor.");
    for (float& frequency : frequencies) {
      const double kept = std::clamp((original * frequency / (2 * std::numbers::pi) - low) / (high - low), 0.0, 1.0);
      frequency = static_cast<float>(frequency * (kept + (1 - kept) / factor));
    }
  }

  ConfigFile& file_;
  std::map<std::string, Entry> values_;
  Json used_ = Json::object();
};

std::vector<int64_t> read_windows(ConfigFile& file, const std::string& type, int64_t blocks) {
  std::vector<int64_t> windows(blocks);
  const bool qwen = type.starts_with("qwen");
  int64_t window = 0;
  if (type != "llama") {
    file.allow({"sliding_window"});
    const bool wanted = !qwen || file.flag("use_sliding_window", false);
    const bool null = file.values().contains("sliding_window") && !file.given("sliding_window");
    if (wanted && !null) window = file.integer("sliding_window", 4096, 1, 1 << 30);
  }
  const int64_t first = qwen ? file.integer("max_window_layers", 28, 0, 1 << 30) : 0;
  for (int64_t block = first; block < blocks; ++block) windows[block] = window;

  file.allow({"layer_types"});
  if (!file.given("layer_types")) return windows;
  const Json& kinds = file.values()["layer_types"];
  if (!kinds.is_array() || std::ssize(kinds) != blocks) {
    file.reject("layer_types", fmt::format("it must be null, or name each of the {} blocks' attention.", blocks));
  }
  for (int64_t block = 0; block < blocks; ++block) {
    const bool slides = kinds[block] == "sliding_attention";
    if (!slides && kinds[block] != "full_attention") {
      file.reject("layer_types", "shardwise has only full_attention and sliding_attention.");
    }
    if (slides && window == 0) file.reject("layer_types", "this model has no sliding_window in use.");
    if (!qwen && slides != (window > 0)) file.reject("layer_types", "all blocks of this model_type are alike.");
    windows[block] = slides ? window : 0;
  }
  return windows;
}

void read_heads(ConfigFile& file, const std::string& type, const Family& family, LlamaConfig& config) {
  config.heads = file.integer("num_attention_heads", 32, 1, 1 << 14);
  const bool null = file.values().contains("num_key_value_heads") || family.key_heads == 0;
  config.key_heads = file.integer("num_key_value_heads", null ? config.heads : family.key_heads, 1, 1 << 14);
  if (config.heads % config.key_heads != 0) {
    file.reject("num_key_value_heads", fmt::format("it must divide num_attention_heads, which is {}.", config.heads));
  }
  if (config.width % config.heads != 0 && (type == "llama" || (type != "qwen3" && !file.given("head_dim")))) {
    file.reject("num_attention_heads", fmt::format("it must divide hidden_size, which is {}.", config.width));
  }
  config.head_size =
      file.integer("head_dim", type == "qwen3" ? 128 : config.width / config.heads, 2, 2 * Rope::most_frequencies);
  if (config.head_size % 2 != 0) file.reject("head_dim", "rope needs an even number.");
}

void refuse_other_maths(ConfigFile& file) {
  for (const char* key : {"rope_interleaved", "use_mrope"}) {
    if (file.given(key) && file.values()[key] != false) file.reject(key, "shardwise does not have that kind of rope.");
  }
  if (file.given("partial_rotary_factor") && file.values()["partial_rotary_factor"] != 1) {
    file.reject("partial_rotary_factor", "rope must turn whole heads.");
  }
  if (file.given("is_causal") && file.values()["is_causal"] != true)
    file.reject("is_causal", "attention here is causal.");
  file.allow({"pretraining_tp"});  // it splits the same products
}

}  // namespace

LlamaReading read_llama_config(ConfigFile& file, const std::string& type) {
  const Family family = family_of(type);
  LlamaConfig config;
  config.vocabulary = file.integer("vocab_size", family.vocabulary, 1, 1 << 24);
  config.width = file.integer("hidden_size", 4096, 1, 1 << 17);
  config.inner_width = file.integer("intermediate_size", family.inner_width, 1, 1 << 20);
  const int64_t context = file.integer("max_position_embeddings", family.context, 1, 1 << 24);
  read_heads(file, type, family, config);
  config.windows = read_windows(file, type, file.integer("num_hidden_layers", 32, 1, 10'000));
  refuse_other_maths(file);
  RopeSettings rope(file);
  config.frequencies = rope.frequencies(config.head_size, context);
  rope.store();

  config.activation = read_activation(file, "hidden_act", "silu");
  config.norm_epsilon = static_cast<float>(file.number("rms_norm_eps", 1e-6, 0, 1e3));
  config.initial_deviation = static_cast<float>(file.number("initializer_range", 0.02, 0, 1e3));
  config.attention_dropout = static_cast<float>(file.number("attention_dropout", 0, 0, 1));
  config.tied_head = file.flag("tie_word_embeddings", false);
  config.projection_bias = (type == "llama" || type == "qwen3") && file.flag("attention_bias", false);
  config.qkv_bias = config.projection_bias || type == "qwen2";
  config.mlp_bias = type == "llama" && file.flag("mlp_bias", false);
  config.head_norms = type == "qwen3";
  if (file.given("pad_token_id")) {
    // PyTorch counts a negative one from the end.
    const int64_t id = file.integer("pad_token_id", 0, -config.vocabulary, config.vocabulary - 1);
    config.padding_id = static_cast<int32_t>((id + config.vocabulary) % config.vocabulary);
  }
  file.set("architectures", {fmt::format("{}ForCausalLM", family.name)});
  return {config, family.name, context};
}

}  // namespace shardwise
