#include "data/rows/fields.h"

#include <algorithm>

#include "runtime/error.h"
#include "runtime/io/text.h"

namespace shardwise {

Fields::Fields(OrderedJson object, const std::vector<std::string>& passed_over, std::string within)
    : object_(std::move(object)), passed_over_(passed_over), within_(std::move(within)) {
  if (!object_.is_object())
    refuse("{} is {}, but it must be an object in braces.", within_.substr(0, within_.size() - 1), shown(object_));
  constexpr size_t most_fields = 2000;  // each is searched for from the object's start
  if (object_.size() > most_fields)
    refuse("has an object of {} fields, but a row or a turn may have {}.", format_count(std::ssize(object_)),
           format_count(most_fields));
  for (const std::string& name : passed_over) object_.erase(name);
}

void Fields::fold_case_unless_any_of(std::initializer_list<std::string_view> names) {
  if (std::ranges::any_of(names, [&](std::string_view name) { return peek(name) != nullptr; })) return;
  OrderedJson folded = OrderedJson::object();
  for (const auto& [name, value] : object_.items()) {
    if (value.is_null() && folded.contains(lowercase(name))) continue;
    OrderedJson& place = folded[lowercase(name)];
    if (!place.is_null()) refuse("{}{} is there twice, in different letter case.", within_, shown(name));
    place = std::move(value);
  }
  object_ = std::move(folded);
}

const OrderedJson* Fields::peek(std::string_view name) const {
  const auto found = object_.find(name);
  return found == object_.end() || found->is_null() ? nullptr : &*found;
}

bool Fields::is_set(std::string_view name) const {
  const OrderedJson* value = peek(name);
  if (value == nullptr || !value->is_string()) return value != nullptr && !value->empty();
  const auto& text = value->get_ref<const std::string&>();
  return !text.empty() && text != "[]" && text != "null";
}

std::optional<OrderedJson> Fields::take(std::string_view name) {
  const auto found = object_.find(name);
  if (found == object_.end() || found->is_null()) return std::nullopt;
  return std::exchange(*found, nullptr);
}

std::string Fields::take_text(std::string_view name) {
  if (peek(name) == nullptr || !peek(name)->is_string()) reject(name, "it must be a string.");
  return std::move(take(name).value_or("").get_ref<std::string&>());
}

OrderedJson Fields::take_list(std::string_view name, const char* members) {
  if (!is_set(name) || !peek(name)->is_array()) reject(name, fmt::format("it must be a list of {}.", members));
  return take(name).value_or(nullptr);
}

std::optional<bool> Fields::take_flag(std::string_view name) {
  const OrderedJson* value = peek(name);
  if (value == nullptr) return std::nullopt;
  const bool on = *value == true || *value == 1;
  if (!on && *value != false && *value != 0) reject(name, "it must be 0 or 1.");
  take(name);
  return on;
}

void Fields::reject(std::string_view name, const std::string& rest) const {
  if (!object_.contains(name)) refuse("{}{} is missing.", within_, name);
  refuse("{}{} is {}, but {}", within_, name, shown(object_[name]), rest);
}

void Fields::reject_unsupported(std::string_view name, const std::string& reason) const {
  refuse("{}{} is {}, but {}\nTo train without this field, list it in data.ignore_fields.", within_, name,
         shown(object_[name]), reason);
}

}  // namespace shardwise
