// Config files and --set, layered and checked. It knows where each value came from and which values were used.
#pragma once

#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "launch/config/keys.h"
#include "models/hf/config_file.h"
#include "runtime/io/json.h"

namespace shardwise {

// Keys are dotted paths. "auto" keeps an earlier layer's value, and null removes it.
class Config {
 public:
  // Refuses, in one message, every key that is unknown or has a value that it does not take.
  Config(const std::vector<std::string>& files, const std::vector<std::string>& assignments);
  // The same for values that have already been read from the file `origin`.
  static Config from_values(const Json& values, const std::string& origin);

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
  // The key's value, or its default from the table of keys.
  template <class Value>
  Value get(const std::string& key) {
    return get(key, default_of(key).get<Value>());
  }
  // For a default that depends on the run.
  template <class Value>
  Value get(const std::string& key, const Value& fallback) {
    const Value value = find<Value>(key).value_or(fallback);
    resolve(key, value);
    return value;
  }
  // Notes the value that the run uses, for resolved().
  void resolve(const std::string& key, const Json& value);

  // Takes a key that has been read out of resolved() again.
  void leave_unresolved(const std::string& top_level_key) { resolved_.erase(top_level_key); }
  // Sets a key on behalf of another, which is its `spelling`. It refuses a key that has a different value already.
  void fill(const std::string& key, const Json& value, const std::string& spelling);
  void remove(const std::string& key) { entries_.erase(key); }

  bool is_auto(const std::string& key) const;
  bool has_section(const std::string& section) const;
  ModelOverrides model_overrides();

  // Throws "FILE: KEY is VALUE, but " + `rest`.
  [[noreturn]] void reject(const std::string& key, const std::string& rest) const;
  // For two keys that say the same thing, and disagree.
  [[noreturn]] void reject_both(const std::string& key, const std::string& other) const;
  const std::vector<std::string>& files() const { return files_; }
  // The file that gave a key, or all files if none did.
  std::string origin(const std::string& key) const;

  // A config of every value that was used.
  const Json& resolved() const { return resolved_; }

  // Reports a key as having no effect, although it has been read.
  void note_no_effect(const std::string& key) { used_.erase(key); }
  // The opposite, for a key that has acted through another, and is not among the resolved.
  void note_use(const std::string& key) { used_.insert(key); }
  std::vector<std::string> keys_without_effect() const;

 private:
  struct Entry {
    Json value;
    std::string origin;
    std::string spelling{};  // the key that it was given as, if that is another
  };

  Config() = default;

  void lay(const std::string& key, const Json& value, const std::string& origin);
  void lay_beneath(const Entry& deepspeed, const std::vector<Entry>& files);
  std::string statement_of(const std::string& key) const;
  void check();
  const Json* use(const std::string& key);

  std::vector<std::string> files_;
  std::map<std::string, Entry> entries_;
  std::set<std::string> used_;
  std::vector<std::string> passed_over_;
  Json resolved_ = Json::object();
};

}  // namespace shardwise
