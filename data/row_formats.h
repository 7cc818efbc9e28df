// The shapes that a JSON row may have, and the ids that each becomes.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string_view>

#include "data/chat.h"

namespace shardwise {

enum class RowFormat : uint8_t { input_ids, messages, sharegpt, alpaca, prompt_completion, prompt_messages, text };

// As data.format takes them.
constexpr std::array<std::string_view, 7> row_format_names{"input_ids",         "messages",        "sharegpt", "alpaca",
                                                           "prompt_completion", "prompt_messages", "text"};
constexpr std::string_view name_of(RowFormat format) { return row_format_names.at(static_cast<size_t>(format)); }

constexpr bool is_conversation(RowFormat format) {
  return format != RowFormat::input_ids && format != RowFormat::prompt_completion && format != RowFormat::text;
}

// Like the rest of this file, it throws InputError in words that follow "FILE: line N: ".
RowFormat format_of(const Json& row);

struct RowEncoder {
  // A row of text gets no labels.
  LabelledIds encode(const Json& row, PieceCache& cache) const;

  RowFormat format = RowFormat::input_ids;
  int64_t vocabulary = 0;
  const Tokenizer* tokenizer = nullptr;  // as far as the format needs them
  const ChatTemplate* chat = nullptr;
};

}  // namespace shardwise
