#include "data/rows/column_advice.h"

#include <fmt/format.h>

#include <algorithm>
#include <vector>

#include "data/rows/columns.h"
#include "runtime/io/text.h"

namespace shardwise {
namespace {

using Names = std::vector<std::string>;

bool is_among(const std::string& field, std::initializer_list<std::string_view> names) {
  return std::ranges::count(names, lowercase(field)) > 0;
}

// It says something about a row, and is no part of what is learnt.
bool is_label(const std::string& field) {
  return lowercase(field).ends_with("_id") ||
         is_among(field, {"id", "idx", "index", "uuid", "url", "source", "category", "topic", "language", "lang",
                          "license", "split", "date", "timestamp", "meta", "metadata", "column 1"});
}

OrderedJson certain_columns(const OrderedJson& row) {
  Names turns;
  Names prompts;
  Names completions;
  Names others;
  for (const auto& [name, value] : row.items()) {
    if (is_label(name)) continue;
    if (holds_turns(value)) {
      turns.push_back(name);
    } else if (is_among(name, {"prompt", "question", "instruction", "query", "problem", "input", "user"})) {
      prompts.push_back(name);
    } else {
      const bool answers =
          is_among(name, {"completion", "answer", "response", "output", "solution", "target", "assistant"});
      (answers ? completions : others).push_back(name);
    }
  }
  const auto is_one_text = [&](const Names& names) { return names.size() == 1 && row[names.front()].is_string(); };
  if (!turns.empty())
    return turns.size() == 1 && completions.empty() ? OrderedJson{{"messages", turns.front()}} : OrderedJson();
  if (is_one_text(prompts) && is_one_text(completions) && others.empty())
    return {{"prompt", prompts.front()}, {"completion", completions.front()}};
  if (prompts.empty() && completions.empty() && is_one_text(others)) return {{"text", others.front()}};
  return {};
}

}  // namespace

std::string advise_on_columns(const OrderedJson& row) {
  const OrderedJson columns = certain_columns(row);
  if (columns.is_null())
    return row.empty() ? "" : "\nSay in data.columns which of its fields stands for which of those.";
  return fmt::format("\nSay in data.columns which is which, for example: \"columns\": {}", json_text(columns));
}

}  // namespace shardwise
