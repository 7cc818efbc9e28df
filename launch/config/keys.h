// Every key that a config may hold. This one table is behind the parser, the defaults, the JSON Schema, the manual's
// reference and the check on resuming. The keys of a model's config.json are not here: its family checks those.
#pragma once

#include <cstdint>
#include <map>
#include <string>

#include "runtime/io/value_rules.h"

namespace shardwise {

// What changes when a key's value does. It decides whether a run may resume with another value, and whether ranks may
// disagree.
enum class Affects : uint8_t {
  results,    // what the run computes
  tokens,     // how files become token ids. A run compares the ids, and not the key
  rounding,   // only the last bits, which matter with `reproducible`
  length,     // where the run ends
  execution,  // speed, memory and what is written beside the model
  one_host,   // like the entry above, but each host may have its own value
};

enum class Role : uint8_t {
  setting,
  spelling,  // another name for a setting, which does not outlast the translation
  inert,     // it is accepted where it would change nothing, and listed at start-up as having no effect
};

struct Default {
  Json value{};         // null if the key has none, or if it depends on the run
  std::string words{};  // for the manual: what stands in for a missing value, or when the value does not apply
};

struct Key : ValueRule {
  Affects affects = Affects::results;
  std::string meaning{};
  Default by_default{};
  std::string topic{};  // `topic` and `order` give the key's place in the manual.
  int order = 0;
  Role role = Role::setting;
};

// By dotted path.
const std::map<std::string, Key>& known_keys();

// In canonical form. It is null for a key that has no fixed default, or that the table lacks.
Json default_of(const std::string& key);

// It also answers for a member of a key's value, such as recompute.layers.0, and for the keys of a model.
Affects affected_by(const std::string& key);

// Whether known keys lie within it. The empty key is the whole config.
bool is_section(const std::string& key);

// A config as one flat object.
Json with_dotted_keys(const Json& config);

// Whether it is a key of the model's config.json.
bool is_model_override(const std::string& key);

// The monitors' sections take anything. What is not understood there is reported as having no effect.
bool is_in_open_section(const std::string& key);

}  // namespace shardwise
