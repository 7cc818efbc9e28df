#include "data/rows/encoder.h"

#include <algorithm>

#include "data/rows/conversation.h"
#include "data/rows/id_rows.h"
#include "runtime/error.h"
#include "runtime/kernels.h"

namespace shardwise {
namespace {

// Appends the end token, unless the ids from `first` on end with it.
void close_document(Ids& ids, size_t first, const Tokenizer& tokenizer) {
  const std::optional<int32_t> end = tokenizer.end_token();
  if (end && (ids.size() <= first || ids.back() != *end)) ids.push_back(*end);
}

LabelledIds read_text_row(Fields& row, const Tokenizer& tokenizer, WordCache& words) {
  LabelledIds all;
  const std::string text = row.take_text("text");
  if (text.empty()) return all;
  tokenizer.encode_start(text, all.ids, words);
  close_document(all.ids, 0, tokenizer);
  return all;
}

// The prompt is encoded alone, as it will be when the model is used.
LabelledIds read_completion_row(Fields& row, const Tokenizer& tokenizer, WordCache& words) {
  for (const char* name : {"system", "tools"}) {
    if (row.is_set(name))
      row.reject_unsupported(
          name, "a prompt that is a string gets no chat template. Write prompt and completion as lists of messages.");
  }
  LabelledIds all;
  const std::string prompt = row.take_text("prompt");
  tokenizer.encode_start(prompt, all.ids, words);
  const size_t given = all.ids.size();
  tokenizer.encode(row.take_text("completion"), all.ids, words,
                   prompt.empty() ? TextPlace::start : TextPlace::continued);
  close_document(all.ids, given, tokenizer);
  all.labels = all.ids;
  std::fill_n(all.labels.begin(), given, no_target);
  return all;
}

// Every target counts equally, so only a weight that leaves a row as it is can be followed.
void refuse_weights(Fields& row) {
  for (const char* name :
       {"weight", "weights", "sample_weight", "loss_weight", "loss_weights", "loss_scale", "advantages"}) {
    if (!row.is_set(name) || row.peek(name)->is_string()) continue;
    if (*row.peek(name) != 1) row.reject_unsupported(name, "shardwise gives every target the same weight.");
    row.take(name);
  }
}

// The row under our names, and its format.
std::pair<Fields, RowFormat> open_row(const RowEncoder& encoder, OrderedJson object, DataNotes& notes) {
  std::optional<RowFormat> known = rename_columns(object, encoder.columns, notes);
  if (encoder.cells_are_text) read_cells(object);
  if (known == RowFormat::prompt_completion && object.contains("prompt") && object["prompt"].is_array())
    known = RowFormat::prompt_messages;
  Fields row(std::move(object), encoder.passed_over);
  const RowFormat format = format_of(row, encoder.format_is_stated ? encoder.format : known);
  return {std::move(row), format};
}

}  // namespace

RowFormat RowEncoder::format_of(OrderedJson object) const {
  DataNotes unheard;
  return open_row(*this, std::move(object), unheard).second;
}

std::vector<LabelledIds> RowEncoder::encode(OrderedJson object, EncoderState& state) const {
  auto [row, own] = open_row(*this, std::move(object), state.notes);
  if (own != format)
    refuse("is a row of {}, but the file's first is one of {}. Give each kind a file of its own.", name_of(own),
           name_of(format));
  if (format != RowFormat::text) refuse_weights(row);

  std::vector<LabelledIds> samples;
  switch (format) {
    case RowFormat::input_ids: samples = read_id_row(row, vocabulary); break;
    case RowFormat::answer: samples.push_back(read_answer_row(row, vocabulary, token_types)); break;
    case RowFormat::text: samples.push_back(read_text_row(row, *tokenizer, state.words)); break;
    case RowFormat::prompt_completion: samples.push_back(read_completion_row(row, *tokenizer, state.words)); break;
    default: samples.push_back(chat->encode(read_conversation(row, format, state.notes), state.words, state.notes));
  }
  for (const auto& [name, value] : row.rest().items()) {
    if (row.is_set(name)) state.notes.ignore(name);
  }
  // A stream's ids are checked as it is read, since its cache serves models of any vocabulary.
  const Ids& ids = samples.front().ids;
  if (const auto outside = std::ranges::find_if(ids, [&](int32_t id) { return id >= vocabulary; });
      outside != ids.end() && format != RowFormat::text) {
    const bool is_start = std::ranges::count(tokenizer->start_tokens(), *outside) > 0;
    refuse("{} the id {}, but the model's vocabulary has only {} entries. Is this the model's tokenizer?",
           is_start ? "the tokenizer's start token has" : "becomes", *outside, vocabulary);
  }
  return samples;
}

}  // namespace shardwise
