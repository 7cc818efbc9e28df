#include "data/tokenizer/charsmap.h"

#include <utf8proc.h>

#include <cstring>

#include "data/tokenizer/unicode.h"
#include "runtime/error.h"

namespace shardwise {
namespace {

std::string from_base64(std::string_view text) {
  constexpr std::string_view digits = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789+/";
  std::string bytes;
  uint32_t bits = 0;
  int count = 0;
  for (const char letter : text.substr(0, text.find('='))) {
    if (digits.find(letter) == std::string_view::npos) refuse("its precompiled_charsmap is not base64");
    bits = bits << 6 | digits.find(letter);
    count += 6;
    if (count >= 8) bytes += static_cast<char>(bits >> (count -= 8));
  }
  return bytes;
}

// Removes the first grapheme cluster from a text, and returns it.
std::string_view take_grapheme(std::string_view& text) {
  const std::string_view whole = text;
  int32_t state = 0;
  for (int32_t point = take_character(text); !text.empty();) {
    std::string_view later = text;
    const int32_t next = take_character(later);
    const bool are_plain = (point | next) < 0x80 && point != '\r';
    if (are_plain || utf8proc_grapheme_break_stateful(point, next, &state)) break;
    point = next;
    text = later;
  }
  return whole.substr(0, whole.size() - text.size());
}

}  // namespace

Charsmap::Charsmap(std::string_view base64) {
  const std::string bytes = from_base64(base64);
  uint32_t trie_bytes = 0;
  std::memcpy(&trie_bytes, bytes.data(), std::min<size_t>(4, bytes.size()));
  if (trie_bytes < 4 || size_t{4} + trie_bytes > bytes.size()) refuse("its precompiled_charsmap is cut short");
  units_.resize(trie_bytes / 4);
  std::memcpy(units_.data(), bytes.data() + 4, units_.size() * 4);
  replacements_ = bytes.substr(4 + trie_bytes);
  if (valid_utf8(replacements_) != replacements_.size()) refuse("its precompiled_charsmap is not UTF-8");
}

// In darts-clone's layout, a unit has its byte in bits 0 to 7, "an entry ends here" in bit 8, and the offset to its
// children from bit 10 on, which bit 9 scales by 256. The child for byte 0 holds an entry's value.
std::optional<std::string_view> Charsmap::look_up(std::string_view text) const {
  const auto unit_at = [&](size_t place) { return place < units_.size() ? units_[place] : ~0U; };
  const auto offset_in = [](uint32_t unit) { return size_t{unit >> 10} << ((unit & 0x200) >> 6); };
  size_t place = offset_in(units_[0]);
  for (const unsigned char byte : text) {
    const uint32_t unit = unit_at(place ^= byte);
    if (byte == 0 || (unit & 0x800000ff) != byte) break;
    place ^= offset_in(unit);
    if ((unit & 0x100) == 0) continue;
    const size_t start = unit_at(place) & 0x7fffffff;
    if (start > replacements_.size() || is_continuation(replacements_[start])) break;
    return replacements_.c_str() + start;
  }
  return std::nullopt;
}

// This follows the tokenizers library, which replaces a short grapheme as a whole, and else each of its characters.
std::string Charsmap::normalize(std::string_view text) const {
  constexpr size_t longest_whole = 5;
  std::string result;
  while (!text.empty()) {
    std::string_view grapheme = take_grapheme(text);
    if (const auto whole = grapheme.size() <= longest_whole ? look_up(grapheme) : std::nullopt) {
      result += *whole;
      continue;
    }
    while (!grapheme.empty()) {
      std::string_view character = grapheme;
      take_character(grapheme);
      character.remove_suffix(grapheme.size());
      result += look_up(character).value_or(character);
    }
  }
  return result;
}

}  // namespace shardwise
