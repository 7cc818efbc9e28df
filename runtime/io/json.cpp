#include "runtime/io/json.h"

#include <algorithm>
#include <cmath>
#include <fstream>
#include <limits>
#include <vector>

#include "runtime/error.h"

namespace shardwise {
namespace {

std::string shortened(std::string text, size_t limit) {
  if (text.size() <= limit) return text;
  while (limit > 0 && (text[limit] & 0xc0) == 0x80) --limit;  // not inside a character
  return text.substr(0, limit) + "...";
}

// Builds the value, and refuses what the library's own parser lets through.
template <class Value>
class Builder {
 public:
  Builder(const std::string& source, bool one_line) : source_(source), one_line_(one_line) {}

  bool null() { return add(nullptr); }
  bool boolean(bool value) { return add(value); }
  bool number_integer(int64_t value) { return add(value); }
  bool number_unsigned(uint64_t value) { return add(value); }
  bool number_float(double value, const std::string& /*text*/) { return add(value); }
  bool string(std::string& value) { return add(std::move(value)); }
  bool binary(Json::binary_t& /*value*/) { return add(nullptr); }
  bool start_object(size_t /*size*/) { return open(Value::object()); }
  bool start_array(size_t /*size*/) { return open(Value::array()); }
  bool end_object() { return close(); }
  bool end_array() { return close(); }

  bool key(std::string& name) {
    levels_.back().members.emplace_back(std::move(name), nullptr);
    return true;
  }

  bool parse_error(size_t /*position*/, const std::string& /*token*/, const Json::exception& error) {
    std::string reason = error.what();
    reason.erase(0, reason.find("] ") + 2);  // the library's own error code
    if (one_line_ && reason.starts_with("parse error at line 1, ")) reason.erase(reason.find("line 1, "), 8);
    refuse("{}: is not valid JSON{}: {}.", source_, path().empty() ? "" : " near " + path(), shortened(reason, 240));
  }

  Value result;

 private:
  using Member = std::pair<std::string, Value>;
  struct Level {
    Value value;
    std::vector<Member> members{};  // of an object, until it is closed
  };

  bool add(Value value) {
    if (levels_.empty()) {
      result = std::move(value);
    } else if (Level& level = levels_.back(); level.value.is_array()) {
      level.value.push_back(std::move(value));
    } else {
      level.members.back().second = std::move(value);
    }
    return true;
  }
  bool open(Value empty) {
    if (levels_.size() > deepest_json) refuse("{}: is nested more than {} deep.", source_, deepest_json);
    levels_.push_back({std::move(empty)});
    return true;
  }
  bool close() {
    Level level = std::move(levels_.back());
    levels_.pop_back();
    if (level.value.is_object()) fill(level.value.template get_ref<typename Value::object_t&>(), level.members);
    return add(std::move(level.value));
  }

  void fill(Json::object_t& object, std::vector<Member>& members) const {
    for (auto& [name, value] : members) {
      if (const auto [place, is_new] = object.emplace(std::move(name), std::move(value)); !is_new) twice(place->first);
    }
  }
  void fill(OrderedJson::object_t& object, std::vector<Member>& members) const {
    std::vector<std::string_view> names;
    names.reserve(members.size());
    object.reserve(members.size());
    for (auto& [name, value] : members) names.push_back(object.emplace_back(std::move(name), std::move(value)).first);
    std::ranges::sort(names);
    if (const auto repeated = std::ranges::adjacent_find(names); repeated != names.end()) twice(*repeated);
  }
  [[noreturn]] void twice(std::string_view name) const {
    refuse("{}: {}{}{} is given twice. Keep one.", source_, path(), path().empty() ? "" : ".",
           shortened(std::string(name), 240));
  }

  std::string path() const {
    std::string text;
    for (const Level& level : levels_) {
      if (!level.members.empty()) text += (text.empty() ? "" : ".") + level.members.back().first;
    }
    return shortened(text, 240);
  }

  const std::string& source_;
  bool one_line_;
  std::vector<Level> levels_;
};

// The library takes a zero byte for the end of its input, and would drop the rest in silence.
bool has_zero_byte(std::string_view text) { return text.find('\0') != std::string_view::npos; }

template <class Value>
Value build(std::string_view text, const std::string& source) {
  if (has_zero_byte(text)) refuse("{}: holds zero bytes, so it is not JSON in UTF-8.", source);
  Builder<Value> builder(source, text.find('\n') == std::string_view::npos);
  Json::sax_parse(text, &builder, Json::input_format_t::json, /*strict=*/true, /*ignore_comments=*/true);
  return std::move(builder.result);
}

}  // namespace

Json parse_json(std::string_view text, const std::string& source) { return build<Json>(text, source); }

OrderedJson parse_ordered_json(std::string_view text, const std::string& source) {
  return build<OrderedJson>(text, source);
}

bool is_json(std::string_view text) { return !has_zero_byte(text) && Json::accept(text); }

Json parse_json_or_text(const std::string& text, const std::string& source) {
  return is_json(text) ? parse_json(text, source) : Json(text);
}

Json parse_own_json(std::string_view text) { return Json::parse(text); }

Json parse_own_json_or_null(std::string_view text) {
  Json value = Json::parse(text, nullptr, /*allow_exceptions=*/false);
  return value.is_discarded() ? Json() : std::move(value);
}

Json read_json_object(const Path& path, Json (*parse)(std::string_view, const std::string&)) {
  Json value = parse(read_text(path), path.string());
  if (!value.is_object()) refuse("{}: holds {}, but an object in braces is needed.", path.string(), shown(value));
  return value;
}

Json read_optional_json_object(const Path& path) { return exists(path) ? read_json_object(path) : Json::object(); }

std::string json_text(const Json& value, int indent) {
  return value.dump(indent, ' ', false, Json::error_handler_t::replace);
}

template <std::same_as<OrderedJson> Ordered>
std::string json_text(const Ordered& value, int indent) {
  return value.dump(indent, ' ', false, Json::error_handler_t::replace);
}
template std::string json_text(const OrderedJson& value, int indent);

std::string ascii_json_text(const Json& value) { return value.dump(2, ' ', true, Json::error_handler_t::replace); }

void write_json(const Path& path, const Json& value) { write_file(path, json_text(value, /*indent=*/2) + "\n"); }

void check_json_output(std::string_view option, const Path& path, const char* key) {
  check_output_file(option, path);
  if (!is_regular_file(path) || is_empty(path)) return;
  bool has_key = false;
  // Nothing is kept, since the file may be large.
  const auto look = [&](int depth, Json::parse_event_t event, const Json& value) {
    has_key = has_key || (depth == 1 && event == Json::parse_event_t::key && value == key);
    return depth == 0;
  };
  std::ignore = Json::parse(std::ifstream(path), look, /*allow_exceptions=*/false);
  if (!has_key)
    refuse("{} {}: exists and was not written by this command, so it is not replaced. Name another file.", option,
           path.string());
}

std::optional<int64_t> as_integer(const Json& value) {
  if (value.is_number_unsigned() && value.get<uint64_t>() > std::numeric_limits<int64_t>::max()) return std::nullopt;
  if (value.is_number_integer()) return value.get<int64_t>();
  if (!value.is_number_float()) return std::nullopt;
  const auto number = value.get<double>();
  if (number != std::floor(number) || std::abs(number) > 0x1p53) return std::nullopt;
  return static_cast<int64_t>(number);
}

std::string shown(const Json& value) { return shortened(json_text(value), 80); }

}  // namespace shardwise
