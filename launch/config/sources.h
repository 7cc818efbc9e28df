// The first stage from configs to Settings: each file and each --set is parsed on its own.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "runtime/io/json.h"

namespace shardwise {

constexpr const char* command_line_origin = "--set";

struct Source {
  std::string origin;                  // for messages: the file's name, or --set
  Json values;                         // an object
  std::map<std::string, int> lines{};  // by dotted key, for YAML
};

Source parse_config_file(const std::string& file);
// Turns key.path=value into the config that says the same.
Source parse_assignment(const std::string& assignment);
// The files, and after them the assignments.
std::vector<Source> parse_sources(const std::vector<std::string>& files, const std::vector<std::string>& assignments);

}  // namespace shardwise
