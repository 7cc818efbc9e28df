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
// "0:07", "1:02:03"
std::string format_duration(double seconds);
// "124,439,808"
std::string format_count(int64_t count);
// "1 rank", "2 ranks"
std::string counted(int64_t count, std::string_view noun);
// "a, b or c"
std::string listed(const std::vector<std::string>& items, std::string_view conjunction = "or");
// For ASCII letters.
std::string lowercase(std::string text);
// " Did you mean NAME?" for the candidate that `word` looks like a slip for, or nothing if none is close. `section`
// goes before the name.
std::string did_you_mean(std::string_view word, const std::vector<std::string>& candidates,
                         std::string_view section = "");
// Replaces what could steer a terminal or reorder a line: control characters but the line feed and the tab, and
// Unicode's marks of direction.
std::string printable(std::string_view text);

}  // namespace shardwise
