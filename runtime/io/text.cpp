#include "runtime/io/text.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

namespace shardwise {
namespace {

// An edit adds, drops or changes a letter, or swaps two neighbours.
size_t edit_distance(std::string_view from, std::string_view to) {
  std::vector<std::vector<size_t>> edits(from.size() + 1, std::vector<size_t>(to.size() + 1));
  for (size_t i = 0; i <= from.size(); ++i) {
    for (size_t j = 0; j <= to.size(); ++j) {
      size_t& best = edits[i][j] = i + j;
      if (i == 0 || j == 0) continue;
      best = std::min(
          {edits[i - 1][j - 1] + (from[i - 1] == to[j - 1] ? 0 : 1), edits[i - 1][j] + 1, edits[i][j - 1] + 1});
      if (i > 1 && j > 1 && from[i - 1] == to[j - 2] && from[i - 2] == to[j - 1])
        best = std::min(best, edits[i - 2][j - 2] + 1);
    }
  }
  return edits.back().back();
}

}  // namespace

std::string format_bytes(int64_t bytes) {
  if (bytes < 1024) return fmt::format("{} B", bytes);
  constexpr std::array units{"KiB", "MiB", "GiB", "TiB"};
  double value = static_cast<double>(bytes) / 1024;
  size_t unit = 0;
  for (; value >= 1024 && unit + 1 < units.size(); ++unit) value /= 1024;
  return fmt::format("{:.{}f} {}", value, unit >= 2 ? 2 : 1, units[unit]);
}

std::string format_seconds(double seconds) {
  if (seconds < 0.1) return fmt::format("{:.3g} ms", seconds * 1e3);
  return seconds < 100 ? fmt::format("{:#.4g} s", seconds) : fmt::format("{:.0f} s", seconds);
}

std::string format_duration(double seconds) {
  const int64_t whole = std::llround(seconds);
  return whole < 3600 ? fmt::format("{}:{:02}", whole / 60, whole % 60)
                      : fmt::format("{}:{:02}:{:02}", whole / 3600, whole / 60 % 60, whole % 60);
}

std::string format_count(int64_t count) {
  std::string digits = std::to_string(count);
  for (auto at = std::ssize(digits) - 3; at > (count < 0 ? 1 : 0); at -= 3) digits.insert(at, 1, ',');
  return digits;
}

std::string counted(int64_t count, std::string_view noun) {
  return fmt::format("{} {}{}", format_count(count), noun, count == 1 ? "" : "s");
}

std::string listed(const std::vector<std::string>& items, std::string_view conjunction) {
  std::string text;
  for (size_t i = 0; i < items.size(); ++i) {
    if (i > 0) text += i + 1 < items.size() ? ", " : fmt::format(" {} ", conjunction);
    text += items[i];
  }
  return text;
}

std::string lowercase(std::string text) {
  for (char& letter : text) {
    if (letter >= 'A' && letter <= 'Z') letter = static_cast<char>(letter - 'A' + 'a');
  }
  return text;
}

std::string did_you_mean(std::string_view word, const std::vector<std::string>& candidates, std::string_view section) {
  const std::string lower = lowercase(std::string(word.substr(0, 200)));
  const auto edits = [&](const std::string& candidate) { return edit_distance(lower, lowercase(candidate)); };
  const auto best = std::ranges::min_element(candidates, {}, edits);
  const bool close = best != candidates.end() && edits(*best) <= std::clamp<size_t>((word.size() + 1) / 4, 1, 3);
  return close ? fmt::format(" Did you mean {}{}?", section, *best) : "";
}

std::string printable(std::string_view text) {
  std::string safe;
  while (!text.empty()) {
    const auto is_within = [&](std::string_view first, std::string_view last) {
      return text.size() >= first.size() && text.substr(0, first.size()) >= first &&
             text.substr(0, first.size()) <= last;
    };
    const auto byte = static_cast<unsigned char>(text.front());
    size_t hidden = (byte < ' ' && byte != '\n' && byte != '\t') || byte == 0x7f ? 1 : 0;
    if (is_within("\xc2\x80", "\xc2\x9f")) hidden = 2;
    // U+202A to U+202E, and U+2066 to U+2069
    if (is_within("\xe2\x80\xaa", "\xe2\x80\xae") || is_within("\xe2\x81\xa6", "\xe2\x81\xa9")) hidden = 3;
    safe += hidden > 0 ? '?' : text.front();
    text.remove_prefix(std::max<size_t>(hidden, 1));
  }
  return safe;
}

}  // namespace shardwise
