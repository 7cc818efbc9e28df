#include "models/hf/rope_config.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>
#include <map>
#include <numbers>

namespace shardwise {
namespace {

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
    if (take("partial_rotary_factor", 1.0) != 1.0) reject("partial_rotary_factor", "RoPE must rotate whole heads.");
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

}  // namespace

std::vector<float> read_rope_frequencies(ConfigFile& file, int64_t head_size, int64_t context) {
  for (const char* key : {"rope_interleaved", "use_mrope"}) {
    if (file.given(key) && file.values()[key] != false) file.reject(key, "shardwise does not have that kind of RoPE.");
  }
  if (file.given("partial_rotary_factor") && file.values()["partial_rotary_factor"] != 1) {
    file.reject("partial_rotary_factor", "RoPE must rotate whole heads.");
  }
  RopeSettings rope(file);
  std::vector<float> frequencies = rope.frequencies(head_size, context);
  rope.store();
  return frequencies;
}

}  // namespace shardwise
