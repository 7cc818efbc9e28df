// Rows of text in aligned columns, for a terminal.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

namespace shardwise {

using TextRows = std::vector<std::vector<std::string>>;

// The last cell of a short row may run on, and widens no column.
inline std::string text_table(const TextRows& rows) {
  const auto characters = [](const std::string& text) -> size_t {
    return std::ranges::count_if(text, [](char byte) { return (byte & 0xc0) != 0x80; });
  };
  std::vector<size_t> widths;
  for (const std::vector<std::string>& row : rows) {
    widths.resize(std::max(widths.size(), row.size()));
    for (size_t column = 0; column + 1 < row.size(); ++column)
      widths[column] = std::max(widths[column], characters(row[column]));
  }
  std::string text;
  for (const std::vector<std::string>& row : rows) {
    for (size_t column = 0; column + 1 < row.size(); ++column)
      text += row[column] + std::string(widths[column] + 2 - characters(row[column]), ' ');
    text += row.back() + "\n";
  }
  return text.substr(0, text.size() - 1);
}

}  // namespace shardwise
