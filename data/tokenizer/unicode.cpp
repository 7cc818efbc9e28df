#include "data/tokenizer/unicode.h"

#include <utf8proc.h>

#include <algorithm>
#include <array>
#include <cstdlib>
#include <memory>

#include "runtime/error.h"

namespace shardwise {
namespace {

// The first character's length, or 0 or less.
ssize_t first_character(std::string_view text, int32_t& point) {
  return utf8proc_iterate(reinterpret_cast<const uint8_t*>(text.data()), std::ssize(text), &point);
}

// The length of the white space character that the text starts with, or 0.
size_t space_at(std::string_view text) {
  int32_t point = 0;
  const ssize_t length = first_character(text, point);
  return length > 0 && is_white_space(point) ? length : 0;
}

constexpr std::array<int32_t, 256> byte_points = [] {
  std::array<int32_t, 256> points{};
  for (int byte = 0, stand_in = 256; byte < 256; ++byte)
    points.at(byte) = (byte >= 33 && byte <= 126) || (byte >= 161 && byte != 173) ? byte : stand_in++;
  return points;
}();

}  // namespace

size_t valid_utf8(std::string_view text) {
  size_t done = 0;
  for (int32_t point = 0; done < text.size();) {
    const ssize_t length = text[done] >= 0 ? 1 : first_character(text.substr(done), point);
    if (length <= 0) break;
    done += length;
  }
  return done;
}

std::string repaired_utf8(std::string_view text) {
  std::string repaired;
  for (size_t valid = valid_utf8(text); valid < text.size(); valid = valid_utf8(text)) {
    repaired.append(text.substr(0, valid)).append("\ufffd");
    text.remove_prefix(valid + 1);
  }
  return repaired.append(text);
}

std::string spell_bytes(std::string_view bytes) {
  std::string symbols;
  for (const unsigned char byte : bytes) append_character(symbols, byte_points[byte]);
  return symbols;
}

std::optional<std::string> bytes_spelt(std::string_view symbols) {
  std::string bytes;
  while (!symbols.empty()) {
    const auto* const found = std::ranges::find(byte_points, take_character(symbols));
    if (found == byte_points.end()) return std::nullopt;
    bytes += static_cast<char>(found - byte_points.begin());
  }
  return bytes;
}

int32_t take_character(std::string_view& text) {
  int32_t point = static_cast<unsigned char>(text.front());
  text.remove_prefix(point < 0x80 ? 1 : std::max<ssize_t>(1, first_character(text, point)));
  return point < 0 ? 0xfffd : point;
}

void append_character(std::string& text, int32_t point) {
  if (point < 0x80) return text.push_back(static_cast<char>(point));
  std::array<uint8_t, 4> bytes{};
  const ssize_t length = utf8proc_encode_char(point, bytes.data());
  text.append(reinterpret_cast<const char*>(bytes.data()), length);
}

bool is_white_space(int32_t point) {
  if (point <= 0x85) return point == ' ' || (point >= '\t' && point <= '\r') || point == 0x85;
  const utf8proc_category_t category = utf8proc_category(point);
  return category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP;
}

std::string normal_form(std::string_view text, std::string_view form) {
  // No form changes ASCII, and NFC changes nothing below U+0300.
  const int first_changed = form == "NFC" ? 0xcc : 0x80;
  if (std::ranges::all_of(text, [=](unsigned char byte) { return byte < first_changed; })) return std::string(text);
  const int options = UTF8PROC_STABLE | (form.ends_with('C') ? UTF8PROC_COMPOSE : UTF8PROC_DECOMPOSE) |
                      (form.starts_with("NFK") ? UTF8PROC_COMPAT : 0);
  uint8_t* result = nullptr;
  const ssize_t length = utf8proc_map(reinterpret_cast<const uint8_t*>(text.data()), std::ssize(text), &result,
                                      static_cast<utf8proc_option_t>(options));
  const std::unique_ptr<void, void (*)(void*)> owner(result, std::free);
  if (length < 0) refuse("the text cannot be normalised: {}", utf8proc_errmsg(length));
  return {reinterpret_cast<const char*>(result), static_cast<size_t>(length)};
}

std::string_view without_leading_space(std::string_view text) {
  while (const size_t length = space_at(text)) text.remove_prefix(length);
  return text;
}

std::string_view without_trailing_space(std::string_view text) {
  while (!text.empty()) {
    size_t last = text.size() - 1;
    while (last > 0 && is_continuation(text[last])) --last;
    if (space_at(text.substr(last)) == 0) break;
    text = text.substr(0, last);
  }
  return text;
}

}  // namespace shardwise
