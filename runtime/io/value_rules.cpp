#include "runtime/io/value_rules.h"

#include <fmt/format.h>

#include <algorithm>
#include <sstream>

#include "runtime/io/text.h"

namespace shardwise::rules {
namespace {

using Canonical = std::optional<Json>;

template <class Test>
ValueRule rule(std::string demand, Json schema, const Test& test) {
  return {[test](const Json& value) { return test(value) ? Canonical(value) : std::nullopt; }, std::move(demand),
          std::move(schema)};
}

Json of_type(const char* type) { return {{"type", type}}; }
Json any_of(const Json& one, const Json& other) { return {{"anyOf", Json::array({one, other})}}; }

Json numbers(const char* bound, double least, double below) {
  Json schema = {{"type", "number"}, {bound, least}};
  if (below < unbounded) schema["exclusiveMaximum"] = below;
  return schema;
}

// Applies a rule to each member of a list or an object.
Canonical each(Json values, const ValueRule& member) {
  for (Json& value : values) {
    const Canonical accepted = member.canonical(value);
    if (!accepted) return std::nullopt;
    value = *accepted;
  }
  return {std::move(values)};
}

}  // namespace

ValueRule anything() {
  return rule("", true, [](const Json& /*value*/) { return true; });
}

ValueRule flag() {
  return rule("it must be true or false.", of_type("boolean"), [](const Json& value) { return value.is_boolean(); });
}

ValueRule whole(int64_t least, int64_t most) {
  return {[=](const Json& value) {
            const std::optional<int64_t> number = as_integer(value);
            return number && *number >= least && *number <= most ? Canonical(*number) : std::nullopt;
          },
          fmt::format("it must be a whole number from {} to {}.", least, most),
          {{"type", "integer"}, {"minimum", least}, {"maximum", most}}};
}

ValueRule at_least(double least, double below) {
  return rule(fmt::format("it must be a number from {}{}.", least,
                          below < unbounded ? fmt::format(" to below {}", below) : " up"),
              numbers("minimum", least, below),
              [=](const Json& value) { return value.is_number() && value >= least && value < below; });
}

ValueRule between(double least, double most) {
  return rule(fmt::format("it must be a number from {:g} to {:g}.", least, most),
              {{"type", "number"}, {"minimum", least}, {"maximum", most}},
              [=](const Json& value) { return value.is_number() && value >= least && value <= most; });
}

ValueRule positive(double below) {
  return rule(
      fmt::format("it must be a number above 0{}.", below < unbounded ? fmt::format(" and below {}", below) : ""),
      numbers("exclusiveMinimum", 0, below),
      [=](const Json& value) { return value.is_number() && value > 0 && value < below; });
}

ValueRule any_object(std::string demand) {
  return rule(std::move(demand), of_type("object"), [](const Json& value) { return value.is_object(); });
}

ValueRule any_text() {
  return rule("it must be text.", of_type("string"), [](const Json& value) {
    return value.is_string() && value.get<std::string>().find('\0') == std::string::npos;
  });
}

ValueRule text(std::string demand) {
  return rule(std::move(demand), {{"type", "string"}, {"minLength", 1}},
              [](const Json& value) { return any_text().canonical(value) && !value.get<std::string>().empty(); });
}

ValueRule memory_size() {
  return {[](const Json& value) -> Canonical {
            if (!value.is_string()) return whole(1, int64_t{1} << 60).canonical(value);
            const std::map<std::string, double> units{{"", 1},         {"b", 1},       {"kb", 1e3},     {"mb", 1e6},
                                                      {"gb", 1e9},     {"tb", 1e12},   {"kib", 0x1p10}, {"mib", 0x1p20},
                                                      {"gib", 0x1p30}, {"tib", 0x1p40}};
            std::istringstream text(lowercase(value));
            double count = 0;
            std::string unit;
            std::string rest;
            text >> count >> unit >> rest;
            const double bytes = units.contains(unit) && rest.empty() ? count * units.at(unit) : 0;
            return bytes >= 1 && bytes < 0x1p60 ? Canonical(static_cast<int64_t>(bytes)) : std::nullopt;
          },
          R"(it must be a number of bytes, or a size such as "16GiB" or "500MB".)",
          any_of(whole(1, int64_t{1} << 60).schema,
                 {{"type", "string"}, {"pattern", R"(^\s*[0-9.eE+]+\s*([kKmMgGtT][iI]?[bB]|[bB])?\s*$)"}})};
}

ValueRule choice(const std::vector<std::string>& choices, std::map<std::string, std::string> synonyms) {
  for (const std::string& name : choices) synonyms[lowercase(name)] = name;
  std::string spellings;
  for (const auto& [spelling, name] : synonyms) {
    spellings += spellings.empty() ? "" : "|";
    for (const char c : spelling)
      spellings += c >= 'a' && c <= 'z' ? fmt::format("[{}{:c}]", c, c - 'a' + 'A') : std::string(1, c);
  }
  return {[synonyms](const Json& value) {
            const auto found = value.is_string() ? synonyms.find(lowercase(value)) : synonyms.end();
            return found == synonyms.end() ? std::nullopt : Canonical(found->second);
          },
          fmt::format("it must be {}.", listed(choices)),
          any_of({{"enum", choices}}, {{"type", "string"}, {"pattern", "^(" + spellings + ")$"}})};
}

ValueRule numbered(const std::vector<std::string>& names, std::string demand) {
  const ValueRule number = whole(0, std::ssize(names) - 1);
  return {[=](const Json& value) {
            const auto name = value.is_string() ? std::ranges::find(names, value.get<std::string>()) : names.end();
            return name != names.end() ? Canonical(name - names.begin()) : number.canonical(value);
          },
          std::move(demand), any_of(number.schema, {{"enum", names}})};
}

ValueRule exactly(const Json& value, std::string demand) {
  return rule(std::move(demand), {{"const", value}}, [value](const Json& given) { return given == value; });
}

ValueRule unsupported() {
  const Json off = parse_own_json(R"([{"const": false}, {"const": {}},
      {"type": "object", "required": ["enabled"], "properties": {"enabled": {"const": false}}}])");
  return rule("shardwise does not have this feature. Remove the key.", {{"anyOf", off}}, [](const Json& value) {
    return value == false || (value.is_object() && (value.empty() || value.value("enabled", Json()) == false));
  });
}

ValueRule either(const ValueRule& one, const ValueRule& other, std::string demand) {
  return {[=](const Json& value) {
            const Canonical first = one.canonical(value);
            return first ? first : other.canonical(value);
          },
          std::move(demand), any_of(one.schema, other.schema)};
}

ValueRule list_of(const ValueRule& member, size_t fewest, size_t most, std::string demand) {
  Json schema = {{"type", "array"}, {"items", member.schema}, {"minItems", fewest}};
  if (most < SIZE_MAX) schema["maxItems"] = most;
  return {[=](const Json& value) {
            return value.is_array() && value.size() >= fewest && value.size() <= most ? each(value, member)
                                                                                      : std::nullopt;
          },
          std::move(demand), schema};
}

ValueRule object_of(const ValueRule& member) {
  return {[=](const Json& value) { return value.is_object() ? each(value, member) : std::nullopt; },
          "",
          {{"type", "object"}, {"additionalProperties", member.schema}}};
}

ValueRule record(const std::map<std::string, ValueRule>& members, const std::vector<std::string>& required) {
  Json schema = {{"type", "object"}, {"additionalProperties", false}, {"required", required}};
  for (const auto& [name, member] : members) schema["properties"][name] = member.schema;
  return {[=](Json value) -> Canonical {
            const auto is_there = [&](const std::string& name) { return value.contains(name); };
            if (!value.is_object() || !std::ranges::all_of(required, is_there)) return std::nullopt;
            for (const auto& item : value.items()) {
              const Canonical member =
                  members.contains(item.key()) ? members.at(item.key()).canonical(item.value()) : std::nullopt;
              if (!member) return std::nullopt;
              item.value() = *member;
            }
            return value;
          },
          "", schema};
}

}  // namespace shardwise::rules
