// YAML as JSON values, under the limits that JSON has. Plain words mean what they do in PyYAML, which reads TRL's
// recipes, except that 1e-4 is a number and that 010 and 1:30 stay text.
#pragma once

#include <map>
#include <string>
#include <string_view>

#include "runtime/io/json.h"

namespace shardwise {

struct YamlDocument {
  Json values{};
  // By dotted key, for the members of mappings that lie in no list.
  std::map<std::string, int> lines{};
  std::map<std::string, std::string> words{};  // the text of a value that was read as a number or a boolean
};

// `source` opens any error message.
YamlDocument parse_yaml(std::string_view text, const std::string& source);

}  // namespace shardwise
