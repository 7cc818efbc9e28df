// Typed look-ups in a JSON object that a user has written, with errors that name the file, the key and what it takes.
#pragma once

#include <cstdint>
#include <optional>
#include <set>
#include <string>
#include <utility>
#include <vector>

#include "runtime/io/value_rules.h"

namespace shardwise {

// A key whose value is null counts as missing.
class JsonReader {
 public:
  // `source` opens each error, as "config.json: " does.
  JsonReader(Json object, std::string source) : values_(std::move(object)), source_(std::move(source)) {}
  virtual ~JsonReader() = default;

  // With the default of each missing key that has been looked up.
  const Json& values() const { return values_; }
  bool given(const std::string& key) const { return values_.contains(key) && !values_[key].is_null(); }
  void set(const std::string& key, Json value) { values_[key] = std::move(value); }
  void remove(const std::string& key) { values_.erase(key); }

  // Without a fallback, the key must be there.
  const Json& get(const std::string& key, const ValueRule& rule, const Json& fallback = {});
  template <class Value>
  std::optional<Value> find(const std::string& key, const ValueRule& rule) {
    allow({key});
    return given(key) ? std::optional(get(key, rule).get<Value>()) : std::nullopt;
  }

  int64_t integer(const std::string& key, int64_t fallback, int64_t least, int64_t most);
  double number(const std::string& key, double fallback, double least, double below);
  bool flag(const std::string& key, bool fallback);

  // Counts these keys as known, although nothing looks them up.
  void allow(const std::vector<std::string>& keys) { known_.insert(keys.begin(), keys.end()); }
  const std::set<std::string>& known_keys() const { return known_; }
  // After all look-ups: refuses any other key as no key of `what`. Those that start with _ are comments.
  void refuse_unknown_keys(const std::string& what) const;

  // Throws "SOURCE: KEY is VALUE, but " + `rest`.
  [[noreturn]] void reject(const std::string& key, const std::string& rest) const;

 protected:
  // The start of an error about a key, up to "but".
  virtual std::string describe(const std::string& key) const;

 private:
  Json values_;
  std::string source_;
  std::set<std::string> known_;
};

}  // namespace shardwise
