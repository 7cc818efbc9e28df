#include "launch/config/sources.h"

#include "launch/config/hjson.h"
#include "launch/config/keys.h"
#include "launch/config/shipped.h"
#include "runtime/error.h"

namespace shardwise {

Source parse_config_file(const std::string& file) {
  if (const std::optional<std::string_view> text = shipped_config_text(file)) return {file, parse_json(*text, file)};
  const std::string extension = lowercase_extension(file);
  try {
    return {file, read_json_object(file, parse_hjson)};
  } catch (const InputError&) {
    if ((extension != ".yaml" && extension != ".yml") || !exists(Path(file))) throw;
  }
  refuse(
      "{}: shardwise reads JSON, not YAML. The keys can stay as they are. Convert the file with PyYAML:\n"
      "python3 -c 'import json, sys, yaml; json.dump(yaml.safe_load(sys.stdin), sys.stdout, indent=2)' < IN.yaml > "
      "OUT.json",
      file);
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
