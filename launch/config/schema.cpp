#include "launch/config/schema.h"

#include <fmt/format.h>

#include <algorithm>
#include <span>
#include <sstream>
#include <utility>
#include <vector>

#include "launch/config/keys.h"

namespace shardwise {
namespace {

// Any key or section may also be "auto" or null.
Json or_unset(const Json& schema) { return {{"anyOf", Json::array({schema, {{"$ref", "#/definitions/unset"}}})}}; }

Json new_section(bool open) {
  return {{"type", "object"}, {"patternProperties", {{"^(_|\\$schema$)", true}}}, {"additionalProperties", open}};
}

std::string default_in_words(const Default& by_default) {
  const Json& value = by_default.value;
  if (value.is_null() || value == Json("")) return by_default.words;
  const std::string text = value.is_string() ? fmt::format("`{}`", value.get<std::string>()) : json_text(value);
  return by_default.words.empty() ? text : text + ", " + by_default.words;
}

const char* on_resuming(Affects affects) {
  if (affects == Affects::results) return "fixed";
  if (affects == Affects::tokens) return "same tokens";
  return affects == Affects::rounding ? "fixed if `reproducible`" : "";
}

using NamedKey = std::pair<std::string, const Key*>;

// Neighbouring keys with one meaning share a row, and a column that no key fills is left out.
std::string table_of(std::span<const NamedKey> keys) {
  bool has_defaults = false;
  bool has_fixed = false;
  for (const auto& [name, key] : keys) {
    has_defaults = has_defaults || !default_in_words(key->by_default).empty();
    has_fixed = has_fixed || *on_resuming(key->affects) != 0;
  }
  const auto optional_cells = [&](std::string_view by_default, std::string_view resuming) {
    return (has_defaults ? fmt::format(" {} |", by_default.empty() ? "unset" : by_default) : "") +
           (has_fixed ? fmt::format(" {} |", resuming.empty() ? "free" : resuming) : "");
  };
  std::string text = fmt::format("| key | meaning |{}\n|---|---|{}{}", optional_cells("default", "on resuming"),
                                 has_defaults ? "---|" : "", has_fixed ? "---|" : "");
  std::string names;
  for (size_t index = 0; index < keys.size(); ++index) {
    const auto& [name, key] = keys[index];
    names += fmt::format("{}`{}`", names.empty() ? "" : ", ", name);
    if (index + 1 < keys.size() && keys[index + 1].second->meaning == key->meaning) continue;
    text += fmt::format("\n| {} | {} |{}", std::exchange(names, ""), key->meaning,
                        optional_cells(default_in_words(key->by_default), on_resuming(key->affects)));
  }
  return text;
}

}  // namespace

Json config_schema() {
  Json root = new_section(false);
  for (const auto& [name, key] : known_keys()) {
    Json* section = &root;
    std::istringstream path(name);
    std::string part;
    for (std::getline(path, part, '.'); !path.eof(); std::getline(path, part, '.')) {
      Json& inner = (*section)["properties"][part];
      if (inner.is_null()) inner = or_unset(new_section(part == "model" || is_in_open_section(name)));
      section = &inner["anyOf"][0];
    }
    Json& entry = (*section)["properties"][part] = or_unset(key.schema);
    const std::string by_default = default_in_words(key.by_default);
    entry["description"] = key.meaning + (by_default.empty() ? "" : fmt::format(" Default: {}.", by_default));
    if (!key.by_default.value.is_null()) entry["default"] = key.by_default.value;
  }
  // The short forms and old names that translate() takes.
  root["properties"]["bfloat16"] = {{"$ref", "#/properties/bf16"}};
  root["properties"]["evaluation_strategy"] = {{"$ref", "#/properties/eval_strategy"}};
  root["properties"]["max_seq_length"] = {{"$ref", "#/properties/max_length"}};
  root["properties"]["max_steps"]["anyOf"].push_back({{"const", -1}});
  for (const char* section : {"bf16", "fp16", "lora", "zero_optimization"})
    root["properties"][section]["anyOf"].push_back({{"type", "boolean"}});
  root["definitions"]["unset"]["enum"] = Json::array({"auto", nullptr});
  root.update({{"$schema", "http://json-schema.org/draft-07/schema#"}, {"title", "A shardwise config"}});
  return root;
}

std::string key_reference() {
  std::vector<NamedKey> keys(known_keys().size());
  for (const auto& [name, key] : known_keys()) keys[key.order] = {name, &key};
  std::string text =
      "# Keys\n\nMade by `shardwise schema --markdown` from the table that the parser uses. [Config](config.md) says "
      "how files combine. The column \"on resuming\" says which keys change a run's results, and so must stay as they "
      "were when it [resumes](checkpoints.md).";
  for (auto first = keys.begin(); first != keys.end();) {
    const std::string& topic = first->second->topic;
    const auto end = std::find_if(first, keys.end(), [&](const NamedKey& key) { return key.second->topic != topic; });
    text += fmt::format("\n\n## {}\n\n{}", topic, table_of({first, end}));
    first = end;
  }
  return text;
}

}  // namespace shardwise
