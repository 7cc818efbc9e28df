#include "models/hf/rope_config.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <numbers>

namespace shardwise {
namespace {

constexpr const char* share_name = "partial_rotary_factor";
constexpr const char* original_context_name = "original_max_position_embeddings";

// The settings by the names that they have within rope_parameters. transformers 5 has them all there, and 4 has them in
// rope_scaling and in keys of their own. An override replaces what the folder says in the other form; otherwise two
// forms must agree.
class RopeSettings {
 public:
  RopeSettings(ConfigFile& file, const RopeKeys& keys) : file_(file), keys_(keys) {
    std::map<std::string, Json> forms{{"rope_parameters", own_parameters()},
                                      {keys.theta, {{"rope_theta", value_of(keys.theta)}}}};
    if (keys.takes_scaling) forms["rope_scaling"] = value_of("rope_scaling");
    if (keys.share != nullptr) forms[keys.share] = {{share_name, value_of(keys.share)}};
    for (const bool overrides : {false, true}) {
      for (const auto& [key, object] : forms) {
        file.allow({key});
        if (file.overridden(key) != overrides) continue;
        if (overrides && (key == "rope_parameters" || key == "rope_scaling") && changes_type(object))
          forget_stored_scaling();
        if (!object.is_null()) add(key, object, overrides);
      }
    }
    // As in transformers, this key wins where it also stands at the top level.
    if (keys.layer_type == nullptr && file.given(original_context_name))
      top_level_context_ = value_of(original_context_name);
  }

  Json take(const std::string& name, const Json& fallback) {
    return used_[name] = values_.contains(name) ? values_[name].value : fallback;
  }
  double positive(const std::string& name, const Json& fallback = {}) {
    const Json value = take(name, fallback);
    if (!value.is_number() || value <= 0 || value > 1e30) reject(name, fmt::format("it needs a {} above 0.", name));
    return value;
  }
  // The optional keys store no default in the config, since transformers computes its own.
  Json optional(const std::string& name, const Json& fallback) {
    return values_.contains(name) ? take(name, {}) : fallback;
  }
  double optional_positive(const std::string& name, double fallback) {
    return values_.contains(name) ? positive(name) : fallback;
  }

  double original_context(int64_t context) {
    if (!top_level_context_.is_null()) values_[original_context_name] = {top_level_context_, original_context_name};
    return positive(original_context_name, context);
  }
  double rotated_share() {
    const double share =
        keys_.share != nullptr ? positive(share_name, keys_.usual_share) : optional_positive(share_name, 1);
    if (keys_.share == nullptr && share != 1) reject(share_name, "this model_type rotates whole heads.");
    if (keys_.share == nullptr) used_.erase(share_name);
    return share;
  }

  [[noreturn]] void reject(const std::string& name, const std::string& rest) const {
    const auto found = values_.find(values_.contains(name) ? name : "rope_type");
    file_.reject(found != values_.end() ? found->second.key : "head_dim", rest);
  }

  // Refuses what has not been taken, and writes both forms, so that either version of transformers reads the result.
  void finish() {
    const Json type = used_["rope_type"];
    for (const auto& [name, entry] : values_) {
      if (!used_.contains(name) && name != share_name && !(keys_.is_phi && name == original_context_name))
        reject(name, fmt::format("the rope type {} has no {}.", shown(type), name));
    }
    Json parameters = keys_.layer_type != nullptr ? value_of("rope_parameters") : Json();
    (keys_.layer_type != nullptr ? parameters[keys_.layer_type] : parameters) = used_;
    file_.set("rope_parameters", parameters);
    file_.set(keys_.theta, used_["rope_theta"]);
    if (keys_.share != nullptr) file_.set(keys_.share, used_[share_name]);
    for (const char* name : {"rope_theta", share_name}) used_.erase(name);
    if (keys_.is_phi) {
      used_["type"] = type;
      for (const char* name : {"rope_type", original_context_name}) used_.erase(name);
    }
    if (keys_.takes_scaling) file_.set("rope_scaling", type == "default" ? Json() : used_);
  }

 private:
  struct Entry {
    Json value;
    std::string key;  // of the config
    bool overrides = false;
  };

  Json value_of(const std::string& key) const { return file_.values().value(key, Json()); }

  Json own_parameters() const {
    Json all = value_of("rope_parameters");
    if (keys_.layer_type == nullptr || !all.is_object()) return all;
    for (const auto& item : all.items()) {
      if (!item.key().ends_with("_attention"))
        file_.reject("rope_parameters", "this model_type needs them under full_attention and sliding_attention.");
    }
    return all.value(keys_.layer_type, Json());
  }

  // Null asks for no scaling.
  bool changes_type(const Json& object) const {
    if (!object.is_object()) return true;
    const Json type = object.value("rope_type", object.value("type", Json()));
    return !type.is_null() && (!values_.contains("rope_type") || values_.at("rope_type").value != type);
  }

  void forget_stored_scaling() {
    std::erase_if(values_, [](const auto& entry) {
      return entry.first != "rope_theta" && entry.first != share_name && !entry.second.overrides;
    });
  }

  void add(const std::string& key, const Json& object, bool is_overridden) {
    if (!object.is_object()) file_.reject(key, "it must be an object or null.");
    for (const auto& item : object.items()) {
      const std::string name = item.key() == "type" ? "rope_type" : item.key();
      Json value = item.value();
      if (value.is_null()) continue;
      if (keys_.is_phi && (value == "su" || value == "yarn")) value = "longrope";
      const auto earlier = values_.find(name);
      // What an overridden section has kept of the folder's yields to any other override.
      const bool overrides = is_overridden && file_.states(key, keys_.layer_type, item.key());
      if (!overrides && earlier != values_.end() && (earlier->second.overrides || is_overridden)) continue;
      if (earlier != values_.end() && earlier->second.overrides == overrides && earlier->second.value != value) {
        file_.reject(key,
                     fmt::format("{} makes {} {}. Keep one.", earlier->second.key, name, shown(earlier->second.value)));
      }
      values_[name] = {value, key, overrides};
    }
  }

  ConfigFile& file_;
  RopeKeys keys_;
  std::map<std::string, Entry> values_;
  Json top_level_context_;
  Json used_ = Json::object();
};

// Llama 3 slows down the long waves alone.
void scale_as_llama3(RopeSettings& settings, Rotation& rotation, int64_t context) {
  const double factor = settings.positive("factor");
  const double low = settings.positive("low_freq_factor");
  const double high = settings.positive("high_freq_factor");
  const double original = settings.original_context(context);
  if (high <= low) settings.reject("high_freq_factor", "high_freq_factor must lie above low_freq_factor.");
  for (float& frequency : rotation.frequencies) {
    const double kept = std::clamp((original * frequency / (2 * std::numbers::pi) - low) / (high - low), 0.0, 1.0);
    frequency = static_cast<float>(frequency * (kept + (1 - kept) / factor));
  }
}

// YaRN keeps the frequencies that complete many periods within the original context, and lowers the frequencies that
// complete less than one.
void scale_as_yarn(RopeSettings& settings, Rotation& rotation, int64_t context, double theta) {
  const double original = settings.original_context(context);
  const double factor = settings.positive("factor", static_cast<double>(context) / original);
  const auto pairs = static_cast<double>(rotation.frequencies.size());
  const auto pair_that_turns = [&](double times) {
    return pairs * std::log(original / (2 * std::numbers::pi * times)) / std::log(theta);
  };
  const bool truncates = settings.optional("truncate", true) != false;
  const double fast = pair_that_turns(settings.optional_positive("beta_fast", 32));
  const double slow = pair_that_turns(settings.optional_positive("beta_slow", 1));
  const double low = std::max(truncates ? std::floor(fast) : fast, 0.0);
  const double high = std::min(truncates ? std::ceil(slow) : slow, 2 * pairs - 1);
  for (size_t j = 0; j < rotation.frequencies.size(); ++j) {
    const double slowed = std::clamp((static_cast<double>(j) - low) / (high == low ? 0.001 : high - low), 0.0, 1.0);
    rotation.frequencies[j] = static_cast<float>(rotation.frequencies[j] * (1 - slowed + slowed / factor));
  }
  const auto growth = [&](double weight) { return factor > 1 ? 0.1 * weight * std::log(factor) + 1 : 1; };
  const double over = settings.optional_positive("mscale", 0);
  const double under = settings.optional_positive("mscale_all_dim", 0);
  const double usual = over > 0 && under > 0 ? growth(over) / growth(under) : growth(1);
  rotation.scale = static_cast<float>(settings.optional_positive("attention_factor", usual));
}

void scale_as_longrope(RopeSettings& settings, Rotation& rotation, int64_t context) {
  const std::vector<float> plain = rotation.frequencies;
  const auto divided_by = [&](const char* name) {
    const Json factors = settings.take(name, {});
    if (!rules::list_of(rules::positive(1e30), plain.size(), plain.size()).canonical(factors))
      settings.reject(name, fmt::format("it needs a {} of {} numbers above 0.", name, plain.size()));
    std::vector<float> all = plain;
    for (size_t j = 0; j < all.size(); ++j) all[j] /= factors[j].get<float>();
    return all;
  };
  rotation.frequencies = divided_by("short_factor");
  rotation.long_frequencies = divided_by("long_factor");
  const double original = std::clamp(settings.original_context(context), 2.0, 0x1p40);
  rotation.short_context = static_cast<int64_t>(original);
  const double factor = settings.optional_positive("factor", static_cast<double>(context) / original);
  const double usual = factor > 1 ? std::sqrt(1 + std::log(factor) / std::log(original)) : 1;
  rotation.scale = static_cast<float>(settings.optional_positive("attention_factor", usual));
}

}  // namespace

Rotation read_rotation(ConfigFile& file, int64_t head_size, int64_t context, const RopeKeys& keys) {
  for (const char* key : {"rope_interleaved", "use_mrope"}) {
    if (file.given(key) && file.values()[key] != false) file.reject(key, "shardwise does not have that kind of RoPE.");
  }
  if (keys.share == nullptr && file.given(share_name) && file.values()[share_name] != 1)
    file.reject(share_name, "this model_type rotates whole heads.");
  RopeSettings settings(file, keys);
  const Json type = settings.take("rope_type", "default");
  const auto theta = static_cast<float>(settings.positive("rope_theta", keys.usual_theta));
  const double share = settings.rotated_share();
  for (const char* name : {"mrope_section", "mrope_interleaved"}) {
    if (keys.has_mrope) settings.optional(name, {});
  }
  const double rotated = std::floor(static_cast<double>(head_size) * share);
  if (share > 1 || rotated < 1)
    settings.reject(share_name, "RoPE must rotate some of each head, and at most all of it.");

  // As transformers computes them, in fp32.
  Rotation rotation{std::vector<float>(static_cast<size_t>(std::ceil(rotated / 2)))};
  for (size_t j = 0; j < rotation.frequencies.size(); ++j)
    rotation.frequencies[j] = 1 / std::pow(theta, static_cast<float>(2 * j) / static_cast<float>(rotated));
  if (type == "linear") {
    for (float& frequency : rotation.frequencies) frequency /= static_cast<float>(settings.positive("factor"));
  } else if (type == "llama3") {
    scale_as_llama3(settings, rotation, context);
  } else if (type == "yarn") {
    scale_as_yarn(settings, rotation, context, theta);
  } else if (type == "longrope") {
    scale_as_longrope(settings, rotation, context);
  } else if (type != "default") {
    settings.reject("rope_type", "shardwise has only the rope types default, linear, llama3, yarn and longrope.");
  }
  settings.finish();
  return rotation;
}

}  // namespace shardwise
