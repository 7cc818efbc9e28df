// What tokenizers and chat templates need to know of UTF-8.
#pragma once

#include <cstddef>
#include <string>
#include <string_view>

namespace shardwise {

// The length of the longest prefix that is valid UTF-8.
size_t valid_utf8(std::string_view text);
// Replaces each invalid byte with U+FFFD.
std::string repaired_utf8(std::string_view text);

// The rest take valid text.
std::string composed(std::string_view text);  // NFC
std::string_view without_leading_space(std::string_view text);
std::string_view without_trailing_space(std::string_view text);

}  // namespace shardwise
