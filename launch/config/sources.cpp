#include "launch/config/sources.h"

#include "launch/config/hjson.h"
#include "launch/config/keys.h"
#include "launch/config/shipped.h"
#include "runtime/error.h"
#include "runtime/io/yaml.h"

namespace shardwise {
namespace {

Source parse_yaml_file(const std::string& file) {
  YamlDocument document = parse_yaml(read_text(file), file);
  if (!document.values.is_object())
    refuse("{}: holds {}, but lines of the form `key: value` are needed.", file,
           document.values.is_null() ? "nothing" : shown(document.values));
  // A folder may be called 2024, and a strategy no.
  for (const auto& [name, word] : document.words) {
    const auto key = known_keys().find(name);
    if (key == known_keys().end()) continue;
    std::string path = "/" + name;
    std::ranges::replace(path, '.', '/');
    if (const Json::json_pointer place(path); document.values.contains(place) &&
                                              !key->second.canonical(document.values[place]) &&
                                              key->second.canonical(word))
      document.values[place] = word;
  }
  return {file, std::move(document.values), std::move(document.lines)};
}

}  // namespace

Source parse_config_file(const std::string& file) {
  if (const std::optional<std::string_view> text = shipped_config_text(file)) return {file, parse_json(*text, file)};
  const std::string extension = lowercase_extension(file);
  if (extension == ".yaml" || extension == ".yml") return parse_yaml_file(file);
  return {file, read_json_object(file, parse_hjson)};
}

Source parse_assignment(const std::string& assignment) {
  const size_t equals = assignment.find('=');
  if (equals == std::string::npos || equals == 0) refuse("--set {}: must have the form key.path=value.", assignment);
  const std::string text = assignment.substr(equals + 1);
  std::string key = assignment.substr(0, equals);
  Json value = parse_json_or_text(text, "--set " + key);
  // A folder may well be called 2024.
  if (const auto known = known_keys().find(key); value.is_number() && known != known_keys().end() &&
                                                 !known->second.canonical(value) && known->second.canonical(text))
    value = text;
  for (size_t dot = key.rfind('.'); dot != std::string::npos; dot = key.rfind('.')) {
    value = Json::object({{key.substr(dot + 1), std::move(value)}});
    key.resize(dot);
  }
  return {command_line_origin, Json::object({{key, std::move(value)}})};
}

std::vector<Source> parse_sources(const std::vector<std::string>& files, const std::vector<std::string>& assignments) {
  std::vector<Source> sources;
  sources.reserve(files.size() + assignments.size());
  for (const std::string& file : files) sources.push_back(parse_config_file(file));
  for (const std::string& assignment : assignments) sources.push_back(parse_assignment(assignment));
  return sources;
}

}  // namespace shardwise
