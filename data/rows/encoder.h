// Turns a JSON row of any format into ids and labels.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "data/chat/template.h"
#include "data/rows/formats.h"

namespace shardwise {

// What one thread keeps from row to row.
struct EncoderState {
  WordCache words{};
  DataNotes notes{};
};

struct RowEncoder {
  // Most rows give one sample. A row of text gets no labels.
  std::vector<LabelledIds> encode(OrderedJson object, EncoderState& state) const;

  RowFormat format = RowFormat::input_ids;
  bool format_is_stated = false;  // otherwise each row's fields must show it
  int64_t vocabulary = 0;
  int64_t token_types = 0;
  std::vector<std::string> passed_over{};  // data.ignore_fields
  const Tokenizer* tokenizer = nullptr;    // these two are null unless the format needs them
  const ChatTemplate* chat = nullptr;
};

}  // namespace shardwise
