#include "data/tokenizer/unicode.h"

#include <utf8proc.h>

#include <algorithm>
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
  if (length <= 0) return 0;
  const utf8proc_category_t category = utf8proc_category(point);
  const bool separator = category >= UTF8PROC_CATEGORY_ZS && category <= UTF8PROC_CATEGORY_ZP;
  return separator || (point >= '\t' && point <= '\r') || point == 0x85 ? length : 0;
}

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

std::string composed(std::string_view text) {
  // Nothing below U+0300 changes.
  if (std::ranges::all_of(text, [](unsigned char byte) { return byte < 0xcc; })) return std::string(text);
  uint8_t* result = nullptr;
  const ssize_t length = utf8proc_map(reinterpret_cast<const uint8_t*>(text.data()), std::ssize(text), &result,
                                      static_cast<utf8proc_option_t>(UTF8PROC_STABLE | UTF8PROC_COMPOSE));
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
    while (last > 0 && (text[last] & 0xc0) == 0x80) --last;
    if (space_at(text.substr(last)) == 0) break;
    text = text.substr(0, last);
  }
  return text;
}

}  // namespace shardwise
