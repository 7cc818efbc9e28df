#include "launch/inputs/data_sources.h"

#include <algorithm>

namespace shardwise {
namespace {

std::vector<std::string> texts_in(const Json& value) {
  return value.is_string() ? std::vector{value.get<std::string>()} : value.get<std::vector<std::string>>();
}

DataSource source_of(const Json& entry, const Columns& columns) {
  if (!entry.is_object()) return {texts_in(entry), columns};
  return {texts_in(entry.at("path")), entry.value("columns", columns),
          entry.contains("weight") ? std::optional(entry["weight"].get<double>()) : std::nullopt};
}

}  // namespace

std::vector<DataSource> read_sources(const Setting<Json>& files, const Columns& columns) {
  const std::optional<Json> value = files.find();
  if (!value) return {};
  const bool has_names = value->is_object() && !value->contains("path");
  const bool has_entries = value->is_array() && std::ranges::any_of(*value, &Json::is_object);
  if (!has_names && !has_entries) return {source_of(*value, columns)};

  std::vector<DataSource> sources;
  for (const auto& item : value->items()) {
    sources.push_back(source_of(item.value(), columns));
    if (has_names) sources.back().name = item.key();
  }
  if (std::ranges::any_of(sources, [](const DataSource& source) { return source.weight.has_value(); })) {
    for (DataSource& source : sources) source.weight = source.weight.value_or(1);
  }
  return sources;
}

}  // namespace shardwise
