// One member of Settings: a typed value that can say where it came from when it is refused.
#pragma once

#include <optional>
#include <string>

#include "launch/config/entry.h"
#include "runtime/error.h"

namespace shardwise {

template <class Value>
class Setting {
 public:
  Setting(const Entries& entries, const std::string& key)
      : entry_(entries.at(key)), has_value_(!entry_.value.is_null() && !entry_.is_idle) {
    if (has_value_) value_ = entry_.value.template get<Value>();
  }

  // Stated or by default. A key that other settings leave without effect has none.
  bool has_value() const { return has_value_; }
  bool is_stated() const { return has_value_ && entry_.is_stated(); }
  bool is_auto() const { return entry_.is_auto; }

  const Value& operator*() const {
    expect(has_value_, "a setting is read that has no value");
    return value_;
  }
  const Value* operator->() const { return &**this; }
  std::optional<Value> find() const { return has_value_ ? std::optional<Value>(value_) : std::nullopt; }
  Value value_or(const Value& fallback) const { return has_value_ ? value_ : fallback; }
  // For a default that depends on the model, the data or the hardware.
  Value stated_or(const Value& fallback) const { return is_stated() ? value_ : fallback; }

  const Entry& entry() const { return entry_; }
  const std::string& key() const { return entry_.key; }
  // The file that gave it, or all files if none did.
  const std::string& origin() const { return entry_.origin; }
  // Throws "FILE: KEY is VALUE, but " + `rest`.
  [[noreturn]] void reject(const std::string& rest) const { entry_.reject(rest); }

 private:
  Entry entry_;
  bool has_value_;
  Value value_{};
};

}  // namespace shardwise
