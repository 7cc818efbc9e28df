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

struct KeyRule {
  // The value in its one canonical form, or none if the key does not take it.
  std::function<std::optional<Json>(const Json&)> canonical{};
  // Completes "KEY is VALUE, but ...".
  std::string demand{};
  Json schema{};
};

namespace rules {

constexpr double unbounded = std::numeric_limits<double>::infinity();

KeyRule anything();
KeyRule flag();
KeyRule whole(int64_t least, int64_t most);
KeyRule at_least(double least, double below = unbounded);
KeyRule positive(double below = unbounded);
KeyRule any_text();
// Not empty.
KeyRule text(std::string demand);
KeyRule memory_size();
// In any case. `synonyms` maps further spellings, in lower case, to choices.
KeyRule choice(const std::vector<std::string>& choices, std::map<std::string, std::string> synonyms = {});
// A number from 0, or the name in that place.
KeyRule numbered(const std::vector<std::string>& names, std::string demand);
KeyRule exactly(const Json& value, std::string demand = "");
// Passes only when switched off.
KeyRule unsupported();

KeyRule either(const KeyRule& one, const KeyRule& other, std::string demand);
KeyRule list_of(const KeyRule& member, size_t fewest, size_t most, std::string demand = "");
KeyRule object_of(const KeyRule& member);

}  // namespace rules
}  // namespace shardwise
