// The kinds of value that keys take. Each rule checks a value, words its demand, and states itself as a JSON Schema.
#pragma once

#include <cstdint>
#include <functional>
#include <limits>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "runtime/io/json.h"

namespace shardwise {

struct ValueRule {
  // The value in its one canonical form, or none if the key does not take it.
  std::function<std::optional<Json>(const Json&)> canonical{};
  // Completes "KEY is VALUE, but ...".
  std::string demand{};
  Json schema{};
};

namespace rules {

constexpr double unbounded = std::numeric_limits<double>::infinity();

ValueRule anything();
ValueRule flag();
ValueRule whole(int64_t least, int64_t most);
ValueRule at_least(double least, double below = unbounded);
ValueRule between(double least, double most);
ValueRule positive(double below = unbounded);
ValueRule any_object(std::string demand);
ValueRule any_text();
// Not empty.
ValueRule text(std::string demand);
ValueRule memory_size();
// In any case. `synonyms` maps further spellings, in lower case, to choices.
ValueRule choice(const std::vector<std::string>& choices, std::map<std::string, std::string> synonyms = {});
// A number from 0, or the name in that place.
ValueRule numbered(const std::vector<std::string>& names, std::string demand);
ValueRule exactly(const Json& value, std::string demand = "");
// Passes only when switched off.
ValueRule unsupported();

ValueRule either(const ValueRule& one, const ValueRule& other, std::string demand);
ValueRule list_of(const ValueRule& member, size_t fewest, size_t most, std::string demand = "");
ValueRule object_of(const ValueRule& member);
// An object with none but these members.
ValueRule record(const std::map<std::string, ValueRule>& members, const std::vector<std::string>& required = {});

}  // namespace rules
}  // namespace shardwise
