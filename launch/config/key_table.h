// The table of keys while it is being filled in. keys.cpp has shardwise's own, and the two files beside it have
// DeepSpeed's and the Trainer's keys.
#pragma once

#include <map>
#include <string>
#include <utility>
#include <vector>

#include "launch/config/keys.h"

namespace shardwise {

struct KeyTable {
  void add(const std::string& name, const ValueRule& rule, Affects affects, const std::string& meaning,
           const Default& by_default = {}) {
    all.emplace(name, Key{rule, affects, meaning, by_default, topic, static_cast<int>(all.size())});
  }
  void add_as(Role role, const std::string& name, const ValueRule& rule, Affects affects, const std::string& meaning,
              const Default& by_default = {}) {
    add(name, rule, affects, meaning, by_default);
    all.at(name).role = role;
  }
  void add_without_effect(const std::string& section, const std::vector<std::string>& names) {
    for (const std::string& name : names)
      add_as(Role::inert, section + name, rules::anything(), Affects::execution,
             "Accepted, and listed at start-up as having no effect.");
  }
  void add_unsupported(const std::string& section, const std::vector<std::string>& names) {
    for (const std::string& name : names)
      add_as(Role::inert, section + name, rules::unsupported(), Affects::execution,
             "Accepted only when it is switched off.");
  }
  // A key of which one value is harmless.
  void add_fixed(const std::string& name, const Json& harmless, const std::string& reason) {
    add_as(Role::inert, name,
           rules::exactly(harmless, reason + " Remove it, or set it to " + json_text(harmless) + "."),
           Affects::execution, "Accepted only as " + json_text(harmless) + ".");
  }

  std::map<std::string, Key> all;
  std::string topic;
};

inline Default is(Json value, const char* exception = "") { return {std::move(value), exception}; }
inline Default described(const char* words) { return {nullptr, words}; }

// The same rule, with a leading ~ expanded in what it takes.
inline ValueRule with_home(ValueRule rule) {
  rule.canonical = [plain = rule.canonical](const Json& value) {
    return plain(value.is_string() ? Json(with_home_expanded(value)) : value);
  };
  return rule;
}

inline ValueRule a_path() { return with_home(rules::text("it must be a path.")); }

void add_deepspeed_keys(KeyTable& keys);
void add_trainer_keys(KeyTable& keys);

}  // namespace shardwise
