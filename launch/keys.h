// Every key that a config may hold, and the values that it takes. The model's own keys are checked by the model.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <optional>
#include <string>

#include "runtime/json.h"

namespace shardwise {

struct KeyRule {
  // The value in its one canonical form, or none if the key does not take it.
  std::function<std::optional<Json>(const Json&)> canonical{};
  // Completes "KEY is VALUE, but ...".
  std::string demand{};
};

// By dotted path. A key that is here, but that nothing reads, is reported as having no effect.
const std::map<std::string, KeyRule>& known_keys();

}  // namespace shardwise
