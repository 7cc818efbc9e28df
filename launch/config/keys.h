// Every key that a config may hold: the one table behind the parser, the JSON Schema and the manual's reference.
// The model's own keys are checked by the model.
#pragma once

#include <map>
#include <string>

#include "runtime/io/value_rules.h"

namespace shardwise {

struct Key : ValueRule {
  int order = 0;  // in the manual
  std::string topic{};
  std::string meaning{};
  std::string fallback{};  // in words, or empty
};

// By dotted path. A key that is here, but that nothing reads, is reported as having no effect.
const std::map<std::string, Key>& known_keys();

// The monitors' sections take anything. What is not understood there is reported as having no effect.
bool is_in_open_section(const std::string& key);

}  // namespace shardwise
