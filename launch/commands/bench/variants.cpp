#include "launch/commands/bench/variants.h"

#include <algorithm>

#include "runtime/error.h"
#include "runtime/io/json.h"

namespace shardwise {
namespace {

std::string key_of(const std::string& assignment) { return assignment.substr(0, assignment.find('=')); }

std::vector<std::string> split_values(const std::string& text) {
  std::vector<std::string> values;
  size_t start = 0;
  for (size_t comma = text.find(','); comma != std::string::npos; comma = text.find(',', comma + 1)) {
    const std::string value = text.substr(start, comma - start);
    if (value.find_first_of("[{\"") == 0 && !is_json(value)) continue;  // the comma is a part of this value
    values.push_back(value);
    start = std::min(text.size(), text.find_first_not_of(' ', comma + 1));
  }
  values.push_back(text.substr(start));
  return values;
}

}  // namespace

Variants expand_assignments(const std::vector<std::string>& assignments) {
  Variants variants{.all = {Variant{.assignments = assignments}}};
  for (size_t index = 0; index < assignments.size(); ++index) {
    const std::string& assignment = assignments[index];
    const std::string key = key_of(assignment);
    const std::vector<std::string> values =
        split_values(assignment.substr(std::min(key.size() + 1, assignment.size())));
    if (values.size() == 1) continue;
    if (std::ranges::count(values, "") > 0)
      refuse("--set {}: one of the values between the commas is empty.", assignment);
    if (std::ranges::count(assignments, key, key_of) > 1)
      refuse("--set {}: that key is set a second time. List all its values in one --set.", assignment);
    if (variants.all.size() * values.size() > most_variants)
      refuse("--set {}: the lists make more than {} combinations, which is the limit.", assignment, most_variants);

    variants.keys.push_back(key);
    std::vector<Variant> combined;
    for (const Variant& earlier : variants.all) {
      for (const std::string& value : values) {
        Variant& variant = combined.emplace_back(earlier);
        variant.assignments[index] = fmt::format("{}={}", key, value);
        variant.values.push_back(value);
      }
    }
    variants.all = std::move(combined);
  }
  return variants;
}

}  // namespace shardwise
