// Turns a JSON row of any format into ids and labels.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "data/chat/template.h"
#include "data/rows/columns.h"
#include "data/rows/rules.h"

namespace shardwise {

// What one thread keeps from row to row.
struct EncoderState {
  WordCache words{};
  DataNotes notes{};
};

struct RowEncoder {
  // Most rows give one sample. A row of text that will be joined to others gets no labels.
  std::vector<LabelledIds> encode(OrderedJson object, EncoderState& state) const;

  // The format of a row, which is `format` if that is stated.
  RowFormat format_of(OrderedJson object) const;

  RowFormat format = RowFormat::input_ids;
  bool format_is_stated = false;  // otherwise each row's fields must show it
  int64_t vocabulary = 0;
  int64_t token_types = 0;
  RowRules rules{};
  const Tokenizer* tokenizer = nullptr;  // `tokenizer` and `chat` are null unless the format needs them.
  const ChatTemplate* chat = nullptr;
  Columns columns{};
  bool cells_are_text = false;  // as in a CSV file

  // The rest is for the tasks that score whole rows.
  RowTask task = RowTask::tokens;
  int64_t row_length = 0;  // the most tokens that go through the model
  bool may_cut = true;
  std::optional<int32_t> padding{};  // A row's score is that of its last other token.
};

}  // namespace shardwise
