// The shapes that a JSON row may have, and the ids that each becomes.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

#include "data/tokenizer/chat.h"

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
constexpr std::string_view name_of(RowFormat format) {
  return format == RowFormat::answer ? "answer" : row_format_names.at(static_cast<size_t>(format));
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

// Like the rest of this file, it throws InputError in words that follow "FILE: line N: ".
RowFormat format_of(const Json& row);

struct RowEncoder {
  // A row of text gets no labels.
  LabelledIds encode(const Json& row, PieceCache& cache) const;

  RowFormat format = RowFormat::input_ids;
  int64_t vocabulary = 0;
  int64_t token_types = 0;
  const Tokenizer* tokenizer = nullptr;  // these are null unless the format needs them
  const ChatTemplate* chat = nullptr;
};

}  // namespace shardwise
