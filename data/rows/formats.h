// The shapes that a JSON row may have.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

#include "data/rows/fields.h"

namespace shardwise {

enum class RowFormat : uint8_t {
  input_ids,
  messages,
  sharegpt,
  alpaca,
  prompt_completion,
  prompt_messages,
  text,
  answer
};

// As data.format takes them. Rows with an answer are not among them, since the model's task decides on those.
constexpr std::array<std::string_view, 7> row_format_names{"input_ids",         "messages",        "sharegpt", "alpaca",
                                                           "prompt_completion", "prompt_messages", "text"};
// data.format also takes this, for a file that is text whatever it starts with.
constexpr std::string_view plain_text_name = "plain";
constexpr std::string_view name_of(RowFormat format) {
  return format == RowFormat::answer ? "answer" : row_format_names.at(static_cast<size_t>(format));
}

// None for any other name.
constexpr std::optional<RowFormat> row_format_named(std::string_view name) {
  const auto* found = std::ranges::find(row_format_names, name);
  return found == row_format_names.end() ? std::nullopt
                                         : std::optional(static_cast<RowFormat>(found - row_format_names.begin()));
}

constexpr bool is_tokenised(RowFormat format) { return format == RowFormat::input_ids || format == RowFormat::answer; }
constexpr bool is_conversation(RowFormat format) {
  return !is_tokenised(format) && format != RowFormat::prompt_completion && format != RowFormat::text;
}

// In a row with an answer, a label is the token's type times `type`, plus these flags.
struct AnswerLabel {
  static constexpr int32_t starts = 1;
  static constexpr int32_t ends = 2;
  static constexpr int32_t known = 4;  // on every token of a row that says where its answer is
  static constexpr int32_t type = 8;
};

// Returns the `stated` format, or else the one that the row's fields show. Refuses a row that is for another kind of
// training, whatever its format: one with preferences, a bad rating or images.
RowFormat format_of(Fields& row, std::optional<RowFormat> stated);

}  // namespace shardwise
