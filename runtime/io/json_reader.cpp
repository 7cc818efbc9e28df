#include "runtime/io/json_reader.h"

#include "runtime/error.h"
#include "runtime/io/text.h"

namespace shardwise {

const Json& JsonReader::get(const std::string& key, const ValueRule& rule, const Json& fallback) {
  allow({key});
  if (!given(key)) values_[key] = fallback;
  const std::optional<Json> canonical = rule.canonical(values_[key]);
  if (!canonical) reject(key, rule.demand);
  return values_[key] = *canonical;
}

int64_t JsonReader::integer(const std::string& key, int64_t fallback, int64_t least, int64_t most) {
  return get(key, rules::whole(least, most), fallback);
}

double JsonReader::number(const std::string& key, double fallback, double least, double below) {
  const double value = get(key, rules::at_least(least, below), fallback);
  set(key, value);  // as 0.0, since transformers checks that it is a float
  return value;
}

bool JsonReader::flag(const std::string& key, bool fallback) { return get(key, rules::flag(), fallback); }

void JsonReader::refuse_unknown_keys(const std::string& what) const {
  for (const auto& item : values_.items()) {
    if (item.key().starts_with('_') || known_.contains(item.key())) continue;
    refuse("{}{} is not a key of {}.{}", source_, item.key(), what,
           did_you_mean(item.key(), {known_.begin(), known_.end()}));
  }
}

void JsonReader::reject(const std::string& key, const std::string& rest) const {
  refuse("{}, but {}", describe(key), rest);
}

std::string JsonReader::describe(const std::string& key) const {
  return fmt::format("{}{} is {}", source_, key, given(key) ? shown(values_[key]) : "missing");
}

}  // namespace shardwise
