// Config files and --set, layered and checked. It knows where each value came from and which values were used.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "models/hf/config_file.h"
#include "runtime/io/json.h"

namespace shardwise {

// Keys are dotted paths. "auto" keeps an earlier layer's value, and null removes it.
class Config {
 public:
  // Refuses, in one message, every key that is unknown or has a value that it does not take.
  Config(const std::vector<std::string>& files, const std::vector<std::string>& assignments);

  // None if the key is missing or "auto".
  template <class Value>
  std::optional<Value> find(const std::string& key) {
    const Json* value = use(key);
    return value != nullptr ? std::optional(value->get<Value>()) : std::nullopt;
  }
  // The same, but the key does not count as used.
  template <class Value>
  std::optional<Value> peek(const std::string& key) const {
    return entries_.contains(key) && !is_auto(key) ? std::optional(entries_.at(key).value.get<Value>()) : std::nullopt;
  }
  template <class Value>
  Value get(const std::string& key, const Value& fallback) {
    const Value value = find<Value>(key).value_or(fallback);
    resolve(key, value);
    defaults_[key] = fallback;
    return value;
  }
  // Notes the value that the run uses, for resolved().
  void resolve(const std::string& key, const Json& value);

  bool is_auto(const std::string& key) const;
  bool has_section(const std::string& section) const;
  ModelOverrides model_overrides();

  // "FILE: KEY is VALUE, but " + `rest`
  [[noreturn]] void reject(const std::string& key, const std::string& rest) const;
  // The file that gave a key, or all files.
  std::string origin(const std::string& key) const;

  // A config of every value that was used.
  const Json& resolved() const { return resolved_; }
  // By dotted key, for those that get() has read.
  const Json& defaults() const { return defaults_; }

  // Lists a key that was read, if the config has it, among those without effect.
  void note_no_effect(const std::string& key) { used_.erase(key); }
  std::vector<std::string> keys_without_effect() const;

 private:
  struct Entry {
    Json value;
    std::string origin;
  };

  void lay(const std::string& key, const Json& value, const std::string& origin);
  void check();
  const Json* use(const std::string& key);

  std::string all_files_;
  std::map<std::string, Entry> entries_;
  std::set<std::string> used_;
  std::vector<std::string> passed_over_;
  Json resolved_ = Json::object();
  Json defaults_ = Json::object();
};

}  // namespace shardwise
