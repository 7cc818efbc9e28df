// A key's value on its way from a config into Settings, together with where it came from.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "runtime/io/json.h"

namespace shardwise {

struct Entry {
  static constexpr int by_default = -1;

  bool is_stated() const { return source != by_default; }
  // The origin, and in YAML the line.
  std::string place() const;
  // Such as "run.json: optimizer.params.lr (from learning_rate) is 0.1".
  std::string statement() const;
  // Throws the statement, ", but " and `rest`.
  [[noreturn]] void reject(const std::string& rest) const;
  // For two keys that say the same thing, and disagree.
  [[noreturn]] void reject_beside(const Entry& other) const;

  std::string key{};  // under shardwise's own name
  Json value{};       // null if it has none
  std::string origin{};
  std::string spelling{};   // the name under which it was given
  int source = by_default;  // the place of its file or --set among all
  // The names under which the key was given before, in their order.
  std::vector<std::string> earlier_spellings{};
  std::string fixed_by{};  // the DeepSpeed file that has this value, which only --set may then change
  bool is_auto = false;    // a source says "auto", and none gives a value
  bool is_idle = false;    // other settings leave it without effect
  int line = 0;            // in a YAML file
  std::string problem{};   // what is wrong with it. That is an error unless a later source replaces the entry
};

// By dotted key.
using Entries = std::map<std::string, Entry>;

// Whether the key is `section` itself, or lies within it.
inline bool lies_in(const std::string& key, const std::string& section) {
  return key.starts_with(section) && (key.size() == section.size() || key[section.size()] == '.');
}

}  // namespace shardwise
