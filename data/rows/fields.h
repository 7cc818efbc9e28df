// The fields of a JSON row, or of a turn in it. It knows which have been read, so that the others can be listed.
// Like all of this folder, it throws InputError in words that follow "FILE: line N: ".
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <vector>

#include "runtime/io/json.h"

namespace shardwise {

class Fields {
 public:
  // A field that is null counts as missing, since tables write a column that a row lacks so. `passed_over` are the
  // names of data.ignore_fields. `within` comes before a field's name in messages, as "messages[2]." does.
  Fields(OrderedJson object, const std::vector<std::string>& passed_over, std::string within = "");

  // Reads "Prompt" as "prompt", unless some field has one of these names as it stands.
  void fold_case_unless_any_of(std::initializer_list<std::string_view> names);

  // Null if it is missing.
  const OrderedJson* peek(std::string_view name) const;
  // Whether it is there, and no empty text, list or object. Tables write those as "[]" and "null" too.
  bool is_set(std::string_view name) const;
  // Each of these removes the field.
  std::optional<OrderedJson> take(std::string_view name);
  std::string take_text(std::string_view name);
  std::string take_text_or_empty(std::string_view name) { return peek(name) != nullptr ? take_text(name) : ""; }
  OrderedJson take_list(std::string_view name, const char* members);
  // For 0, 1, false and true.
  std::optional<bool> take_flag(std::string_view name);

  // Throws "NAME is VALUE, but " + `rest`.
  [[noreturn]] void reject(std::string_view name, const std::string& rest) const;
  // Refuses a field that would change the loss in a way that shardwise does not follow, and names the way round.
  [[noreturn]] void reject_unsupported(std::string_view name, const std::string& reason) const;

  // The fields that are left, null or not.
  const OrderedJson& rest() const { return object_; }
  const std::vector<std::string>& passed_over() const { return passed_over_; }

 private:
  OrderedJson object_;
  const std::vector<std::string>& passed_over_;
  std::string within_;
};

}  // namespace shardwise
