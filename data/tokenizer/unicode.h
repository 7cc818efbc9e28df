// What tokenizers and chat templates need to know of UTF-8.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

namespace shardwise {

// The length of the longest prefix that is valid UTF-8.
size_t valid_utf8(std::string_view text);
// Replaces each invalid byte with U+FFFD.
std::string repaired_utf8(std::string_view text);

// A byte-level tokenizer spells each byte as a printable character: its own code point, or else the next from 256 on.
std::string spell_bytes(std::string_view bytes);
// None if there is a character that stands for no byte, as a special token may have.
std::optional<std::string> bytes_spelt(std::string_view symbols);

// The rest take valid text.

// Removes the first character from a text that is not empty, and returns its code point.
int32_t take_character(std::string_view& text);
void append_character(std::string& text, int32_t point);
// Whether a byte lies inside a character.
inline bool is_continuation(char byte) { return (byte & 0xc0) == 0x80; }

// `form` is NFC, NFD, NFKC or NFKD.
std::string normal_form(std::string_view text, std::string_view form);
bool is_white_space(int32_t point);
std::string_view without_leading_space(std::string_view text);
std::string_view without_trailing_space(std::string_view text);

}  // namespace shardwise
