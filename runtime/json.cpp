#include "runtime/json.h"

#include <cmath>
#include <limits>
#include <set>
#include <vector>

#include "runtime/error.h"

namespace shardwise {
namespace {

constexpr int deepest_nesting = 64;
constexpr int64_t largest_file = 64 << 20;

// Watches a parse for what the library lets through.
class Watcher {
 public:
  explicit Watcher(const std::string& source) : source_(source) {}

  bool operator()(int depth, Json::parse_event_t event, const Json& parsed) {
    if (depth > deepest_nesting) refuse("{}: is nested more than {} deep.", source_, deepest_nesting);
    if (event == Json::parse_event_t::object_start) objects_.emplace_back();
    if (event == Json::parse_event_t::object_end) objects_.pop_back();
    if (event == Json::parse_event_t::key) {
      Object& object = objects_.back();
      object.latest = parsed.get<std::string>();
      if (!object.keys.insert(object.latest).second) refuse("{}: {} is given twice. Keep one.", source_, path());
    }
    return true;
  }

  // The dotted path of the latest key.
  std::string path() const {
    std::string text;
    for (const Object& object : objects_) {
      if (!object.latest.empty()) text += (text.empty() ? "" : ".") + object.latest;
    }
    return text;
  }

 private:
  struct Object {
    std::set<std::string> keys;
    std::string latest;
  };

  const std::string& source_;
  std::vector<Object> objects_;
};

std::string shortened(std::string text, size_t limit) {
  if (text.size() <= limit) return text;
  while ((text[limit] & 0xc0) == 0x80) --limit;  // not inside a character
  return text.substr(0, limit) + "...";
}

}  // namespace

Json parse_json(std::string_view text, const std::string& source) {
  // The library takes a zero byte for the end of its input, and would drop the rest in silence.
  if (text.find('\0') != std::string_view::npos) refuse("{}: holds zero bytes, so it is not JSON in UTF-8.", source);
  Watcher watcher(source);
  try {
    return Json::parse(text, std::ref(watcher), /*allow_exceptions=*/true, /*ignore_comments=*/true);
  } catch (const Json::exception& error) {
    std::string reason = error.what();
    reason.erase(0, reason.find("] ") + 2);  // the library's own error code
    if (text.find('\n') == std::string_view::npos && reason.starts_with("parse error at line 1, ")) {
      reason.erase(reason.find("line 1, "), 8);
    }
    const std::string path = watcher.path();
    refuse("{}: is not valid JSON{}: {}.", source, path.empty() ? "" : " near " + path, shortened(reason, 240));
  }
}

Json read_json_object(const Path& path) {
  const std::string text = read_file(path, largest_file);
  Json value = parse_json(without_byte_order_mark(text, path), path.string());
  if (!value.is_object()) refuse("{}: holds {}, but an object in braces is needed.", path.string(), shown(value));
  return value;
}

void write_json(const Path& path, const Json& value) {
  write_file(path, value.dump(2, ' ', false, Json::error_handler_t::replace) + "\n");
}

std::optional<int64_t> as_integer(const Json& value) {
  if (value.is_number_unsigned() && value.get<uint64_t>() > std::numeric_limits<int64_t>::max()) return std::nullopt;
  if (value.is_number_integer()) return value.get<int64_t>();
  if (!value.is_number_float()) return std::nullopt;
  const auto number = value.get<double>();
  if (number != std::floor(number) || std::abs(number) > 0x1p53) return std::nullopt;
  return static_cast<int64_t>(number);
}

std::string shown(const Json& value) {
  return shortened(value.dump(-1, ' ', false, Json::error_handler_t::replace), 80);
}

}  // namespace shardwise
