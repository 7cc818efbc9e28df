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
  answer,
  // For DPO and reward models.
  pair_ids,
  pair_text,
  pair_messages,
  // For classifiers.
  labelled_ids,
  labelled_text,
  labelled_messages
};

// What a model's task needs of its rows. The formats up to `answer` are those of the first.
enum class RowTask : uint8_t { tokens, dpo, reward, classification };

// As data.format takes them. The others are not among them, since the model's task decides on those.
constexpr std::array<std::string_view, 7> row_format_names{"input_ids",         "messages",        "sharegpt", "alpaca",
                                                           "prompt_completion", "prompt_messages", "text"};
// data.format also takes this, for a file that is text whatever it starts with.
constexpr std::string_view plain_text_name = "plain";
constexpr std::string_view name_of(RowFormat format) {
  constexpr std::array<std::string_view, 7> others{
      "answer",       "pairs of ids",  "pairs of texts",        "pairs of conversations",
      "labelled ids", "labelled text", "labelled conversations"};
  const auto index = static_cast<size_t>(format);
  return index < row_format_names.size() ? row_format_names.at(index) : others.at(index - row_format_names.size());
}

// None for any other name.
constexpr std::optional<RowFormat> row_format_named(std::string_view name) {
  const auto* found = std::ranges::find(row_format_names, name);
  return found == row_format_names.end() ? std::nullopt
                                         : std::optional(static_cast<RowFormat>(found - row_format_names.begin()));
}

constexpr bool is_tokenised(RowFormat format) {
  using enum RowFormat;
  return format == input_ids || format == answer || format == pair_ids || format == labelled_ids;
}
constexpr bool is_conversation(RowFormat format) {
  using enum RowFormat;
  return !is_tokenised(format) && format != prompt_completion && format != text && format != pair_text &&
         format != labelled_text;
}

// In a row with an answer, a label is the token's type times `type`, plus these flags.
struct AnswerLabel {
  static constexpr int32_t starts = 1;
  static constexpr int32_t ends = 2;
  static constexpr int32_t known = 4;  // on every token of a row that says where its answer is
  static constexpr int32_t type = 8;
};

// Returns the `stated` format, or else the one that the row's fields show. It refuses a row that is for another task,
// and names that task. It also refuses a row with a bad rating or with images.
RowFormat format_of(Fields& row, std::optional<RowFormat> stated, RowTask task);

}  // namespace shardwise
