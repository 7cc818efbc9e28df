// Words for messages: sizes, counts, lists, and the nearest spelling of a name.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace shardwise {

// "1.50 GiB"
std::string format_bytes(int64_t bytes);
// "1.25 s", "31.0 ms"
std::string format_seconds(double seconds);
// "124,439,808"
std::string format_count(int64_t count);
// "1 rank", "2 ranks"
std::string counted(int64_t count, std::string_view noun);
// "a, b or c"
std::string listed(const std::vector<std::string>& items, std::string_view conjunction = "or");
// For ASCII letters.
std::string lowercase(std::string text);
// The candidate that the fewest edits turn `word` into.
std::string nearest(std::string_view word, const std::vector<std::string>& candidates);

}  // namespace shardwise
