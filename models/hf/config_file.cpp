#include "models/hf/config_file.h"

#include "runtime/error.h"
#include "runtime/io/text.h"

namespace shardwise {

Json overlaid_section(const Json& earlier, const Json& later) {
  if (!earlier.is_object() || !later.is_object()) return later;
  const auto type_of = [](const Json& section) { return section.value("rope_type", section.value("type", Json())); };
  const bool changes_type = !type_of(later).is_null() && type_of(later) != type_of(earlier);
  Json section = Json::object();
  for (const auto& [name, value] : earlier.items()) {
    if (!changes_type || type_of(earlier).is_null() || name == "rope_theta" || name == "partial_rotary_factor")
      section[name] = value;
  }
  for (const auto& [name, value] : later.items()) section[name] = overlaid_section(section.value(name, Json()), value);
  return section;
}

ConfigFile::ConfigFile(const std::optional<Path>& path, ModelOverrides overrides)
    : ConfigFile(path ? read_json_object(*path) : Json::object(), path ? path->string() + ": " : "", "",
                 std::move(overrides)) {}

ConfigFile::ConfigFile(const Json& stored, const std::string& source, std::string keys_prefix, ModelOverrides overrides)
    : JsonReader(stored, source + keys_prefix),
      stored_(stored),
      file_source_(source),
      keys_prefix_(std::move(keys_prefix)),
      fresh_(source.empty()),
      overrides_(std::move(overrides)) {
  for (const auto& item : values().items()) allow({item.key()});
  for (const auto& [key, entry] : overrides_) set(key, overlaid_section(values().value(key, Json()), entry.value));
}

ConfigFile ConfigFile::section(const std::string& key) const {
  if (!given(key) || !values()[key].is_object()) reject(key, "it must be an object.");
  ModelOverrides members;
  if (overridden(key)) {
    for (const auto& [name, value] : overrides_.at(key).value.items())
      members[name] = {value, overrides_.at(key).origin};
  }
  const Json own = stored_.value(key, Json());
  return {own.is_object() ? own : Json::object(), file_source_, keys_prefix_ + key + ".", std::move(members)};
}

bool ConfigFile::states(const std::string& key, const char* part, const std::string& member) const {
  const Json& value = overrides_.at(key).value;
  return !value.is_object() || value.contains(member) ||
         (part != nullptr && value.contains(part) && value[part].contains(member));
}

std::string ConfigFile::choice(const std::string& key, const std::string& fallback,
                               const std::vector<std::string>& choices) {
  ValueRule rule = rules::choice(choices);
  rule.demand = fmt::format("shardwise has only {}.", listed(choices, "and"));
  return get(key, rule, fallback);
}

void ConfigFile::check_divides(const std::string& divisor, const std::string& multiple) const {
  if (values().at(multiple).get<int64_t>() % values().at(divisor).get<int64_t>() == 0) return;
  if (!overridden(divisor) && overridden(multiple)) {
    reject(multiple, fmt::format("it must be a multiple of {}, which is {}.", divisor, shown(values()[divisor])));
  }
  reject(divisor, fmt::format("it must divide {}, which is {}.", multiple, shown(values()[multiple])));
}

std::string ConfigFile::describe(const std::string& key) const {
  const std::string value = shown(values().value(key, Json()));
  if (overridden(key)) return fmt::format("{}: model.{} is {}", overrides_.at(key).origin, keys_prefix_ + key, value);
  return fresh_ ? fmt::format("model.{} is {} by default", key, value) : JsonReader::describe(key);
}

void ConfigFile::check_overrides() const {
  for (const auto& [key, entry] : overrides_) {
    if (known_keys().contains(key)) continue;
    std::vector<std::string> candidates(known_keys().begin(), known_keys().end());
    if (!is_section()) candidates.emplace_back("from");
    const std::string prefix = "model." + keys_prefix_;
    const bool is_of_text = given("text_config") && values()["text_config"].contains(key);
    refuse(
        "{}: {}{} is not a key of this model.{}", entry.origin, prefix, key,
        is_of_text ? fmt::format(" Did you mean model.text_config.{}?", key) : did_you_mean(key, candidates, prefix));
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
