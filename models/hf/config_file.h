// A model's config.json with the user's overrides on top: typed look-ups whose errors say where a value came from.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <set>
#include <string>
#include <vector>

#include "runtime/io/json.h"
#include "runtime/kernels.h"

namespace shardwise {

struct ModelOverride {
  Json value{};
  std::string origin{};  // the file that gave it
};
using ModelOverrides = std::map<std::string, ModelOverride>;

// A look-up of a missing or null key stores its fallback, so values() ends up complete.
class ConfigFile {
 public:
  // Without a folder, the overrides describe a fresh model.
  ConfigFile(const std::optional<Path>& folder, ModelOverrides overrides);

  bool fresh() const { return !path_; }
  const Json& values() const { return values_; }
  bool given(const std::string& key) const { return values_.contains(key) && !values_[key].is_null(); }
  bool overridden(const std::string& key) const { return overrides_.contains(key); }
  void set(const std::string& key, Json value) { values_[key] = std::move(value); }
  void remove(const std::string& key) { values_.erase(key); }

  int64_t integer(const std::string& key, int64_t fallback, int64_t least, int64_t most);
  // In [least, below).
  double number(const std::string& key, double fallback, double least, double below);
  bool flag(const std::string& key, bool fallback);
  std::string choice(const std::string& key, const std::string& fallback, const std::vector<std::string>& choices);
  // Of two whole numbers that have been looked up. It blames the one that the user gave.
  void check_divides(const std::string& divisor, const std::string& multiple) const;
  // Keys that may be overridden although nothing here reads them.
  void allow(const std::vector<std::string>& keys) { known_.insert(keys.begin(), keys.end()); }

  // "FILE: KEY is VALUE, but " + `rest`
  [[noreturn]] void reject(const std::string& key, const std::string& rest) const;
  // After all look-ups: refuses an override that none of them, nor the folder's own file, knows.
  void check_overrides() const;

 private:
  const Json& look_up(const std::string& key, Json fallback);

  std::optional<Path> path_;
  ModelOverrides overrides_;
  Json values_ = Json::object();
  std::set<std::string> known_;
};

Activation read_activation(ConfigFile& file, const std::string& key, const std::string& fallback);
// None for a fresh model, and transformers' 0.1 for a folder that does not say.
float read_dropout(ConfigFile& file, const std::string& key);
// Cross-attention and pruned heads.
void refuse_changed_attention(ConfigFile& file);

}  // namespace shardwise
