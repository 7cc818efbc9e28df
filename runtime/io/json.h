// Strict JSON for every file that users bring: no duplicate keys, bounded nesting, and errors that say where.
// Other files call these functions rather than the library's parse() and dump(), which are slow to compile.
#pragma once

#include <concepts>
#include <cstdint>
#include <nlohmann/json.hpp>
#include <optional>
#include <string>
#include <string_view>

#include "runtime/io/file.h"

namespace shardwise {

using Json = nlohmann::json;
// Its objects keep the order of their keys, and are searched from end to end.
using OrderedJson = nlohmann::ordered_json;

constexpr size_t deepest_json = 64;

// Comments pass. `source` opens any error message.
Json parse_json(std::string_view text, const std::string& source);
OrderedJson parse_ordered_json(std::string_view text, const std::string& source);
// Whether the text is one JSON value, without comments.
bool is_json(std::string_view text);
// That value, or else the text itself as a string.
Json parse_json_or_text(const std::string& text, const std::string& source);
// For JSON that shardwise wrote itself, without limits. If the text is damaged, parse_own_json() throws.
Json parse_own_json(std::string_view text);
Json parse_own_json_or_null(std::string_view text);
// A file of at most 64 MiB that holds one object.
Json read_json_object(const Path& path, Json (*parse)(std::string_view, const std::string&) = parse_json);
// A missing file counts as an empty object.
Json read_optional_json_object(const Path& path);
// In one line, unless indented. Bytes that are not UTF-8, as a path may have, become U+FFFD.
std::string json_text(const Json& value, int indent = -1);
template <std::same_as<OrderedJson> Ordered>  // so that all other types convert to Json
std::string json_text(const Ordered& value, int indent = -1);
// Indented, and with escapes for all but ASCII, so that a terminal can be given it as it is.
std::string ascii_json_text(const Json& value);
void write_json(const Path& path, const Json& value);

// As check_output_file(), and it refuses to replace a file that is no JSON object with this key.
void check_json_output(std::string_view option, const Path& path, const char* key);

// Also for a whole number written as 5e8 or 8.0.
std::optional<int64_t> as_integer(const Json& value);
// The value as a message shows it, cut short if long.
std::string shown(const Json& value);

}  // namespace shardwise
