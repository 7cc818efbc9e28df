#include "models/hf/config_file.h"

#include <algorithm>

#include "runtime/error.h"
#include "runtime/io/text.h"

namespace shardwise {

ConfigFile::ConfigFile(const std::optional<Path>& folder, ModelOverrides overrides) : overrides_(std::move(overrides)) {
  if (folder) {
    path_ = *folder / "config.json";
    values_ = read_json_object(*path_);
    for (const auto& item : values_.items()) known_.insert(item.key());
  }
  for (const auto& [key, given] : overrides_) values_[key] = given.value;
}

const Json& ConfigFile::look_up(const std::string& key, Json fallback) {
  known_.insert(key);
  if (!given(key)) values_[key] = std::move(fallback);
  return values_[key];
}

int64_t ConfigFile::integer(const std::string& key, int64_t fallback, int64_t least, int64_t most) {
  const std::optional<int64_t> value = as_integer(look_up(key, fallback));
  if (!value || *value < least || *value > most) {
    reject(key, fmt::format("it must be a whole number from {} to {}.", least, most));
  }
  values_[key] = *value;  // transformers would not take 768.0
  return *value;
}

double ConfigFile::number(const std::string& key, double fallback, double least, double below) {
  const Json& value = look_up(key, fallback);
  if (!value.is_number() || value < least || value >= below) {
    reject(key, fmt::format("it must be a number from {} to below {}.", least, below));
  }
  return values_[key] = value.get<double>();
}

bool ConfigFile::flag(const std::string& key, bool fallback) {
  const Json& value = look_up(key, fallback);
  if (!value.is_boolean()) reject(key, "it must be true or false.");
  return value;
}

std::string ConfigFile::choice(const std::string& key, const std::string& fallback,
                               const std::vector<std::string>& choices) {
  const Json& value = look_up(key, fallback);
  if (!value.is_string() || std::ranges::count(choices, value.get<std::string>()) == 0) {
    reject(key, fmt::format("shardwise has only {}.", listed(choices, "and")));
  }
  return value;
}

void ConfigFile::check_divides(const std::string& divisor, const std::string& multiple) const {
  if (values_.at(multiple).get<int64_t>() % values_.at(divisor).get<int64_t>() == 0) return;
  if (!overridden(divisor) && overridden(multiple)) {
    reject(multiple, fmt::format("it must be a multiple of {}, which is {}.", divisor, shown(values_[divisor])));
  }
  reject(divisor, fmt::format("it must divide {}, which is {}.", multiple, shown(values_[multiple])));
}

void ConfigFile::reject(const std::string& key, const std::string& rest) const {
  const std::string value = shown(values_.value(key, Json()));
  if (overridden(key)) refuse("{}: model.{} is {}, but {}", overrides_.at(key).origin, key, value, rest);
  if (path_) refuse("{}: {} is {}, but {}", path_->string(), key, value, rest);
  refuse("model.{} is {} by default, but {}", key, value, rest);
}

void ConfigFile::check_overrides() const {
  for (const auto& [key, given] : overrides_) {
    if (known_.contains(key)) continue;
    std::vector<std::string> candidates(known_.begin(), known_.end());
    candidates.emplace_back("from");
    refuse("{}: model.{} is not a key of this model. Did you mean model.{}?", given.origin, key,
           nearest(key, candidates));
  }
}

Activation read_activation(ConfigFile& file, const std::string& key, const std::string& fallback) {
  const std::string name =
      file.choice(key, fallback, {"gelu_new", "gelu_pytorch_tanh", "gelu_fast", "gelu", "relu", "silu", "swish"});
  if (name == "silu" || name == "swish") return Activation::silu;
  if (name == "relu") return Activation::relu;
  return name == "gelu" ? Activation::gelu_erf : Activation::gelu_tanh;
}

float read_dropout(ConfigFile& file, const std::string& key) {
  return static_cast<float>(file.number(key, file.fresh() ? 0 : 0.1, 0, 1));
}

void refuse_changed_attention(ConfigFile& file) {
  if (file.flag("add_cross_attention", false)) file.reject("add_cross_attention", "shardwise has no cross-attention.");
  if (file.given("pruned_heads") && !file.values()["pruned_heads"].empty()) {
    file.reject("pruned_heads", "shardwise cannot prune heads.");
  }
  file.allow({"pruned_heads"});
}

}  // namespace shardwise
