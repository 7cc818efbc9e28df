// Text as editors save it: with a byte order mark, or in UTF-16 or UTF-32.
#pragma once

#include <cstdint>
#include <functional>
#include <string>
#include <string_view>

namespace shardwise {

// Whether a byte order mark announces UTF-16 or UTF-32.
bool is_wide_text(std::string_view bytes);

// Converts such a text. `read` returns its bytes from an offset on, as many as it likes, and none at the end. `take`
// gets pieces of UTF-8. `source` opens any error.
void narrow_text(const std::function<std::string(int64_t offset)>& read, const std::string& source,
                 const std::function<void(std::string_view piece)>& take);

std::string_view without_byte_order_mark(std::string_view utf8);

// A whole file's bytes as UTF-8 without a mark.
std::string as_utf8(std::string bytes, const std::string& source);

}  // namespace shardwise
