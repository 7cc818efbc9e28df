#include "data/rows/encoder.h"

#include <algorithm>

#include "data/rows/conversation.h"
#include "data/rows/id_rows.h"
#include "data/rows/scored_rows.h"
#include "runtime/error.h"
#include "runtime/io/text.h"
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
LabelledIds read_completion_row(Fields& row, const Tokenizer& tokenizer, WordCache& words, bool only_completion) {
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
  if (only_completion) std::fill_n(all.labels.begin(), given, no_target);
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

// A field that is nearly one of the format's optional ones would be ignored, and the row trained on without it.
void refuse_misspelt_fields(const Fields& row, RowFormat format) {
  std::vector<std::string> optional;
  if (format == RowFormat::input_ids) optional = {"labels", "attention_mask", "position_ids", "completion_mask"};
  if (is_conversation(format)) optional = {"system", "tools"};
  if (format == RowFormat::labelled_text) optional = {"text_pair"};
  if (format == RowFormat::pair_text || format == RowFormat::pair_messages) optional.emplace_back("prompt");
  if (format == RowFormat::alpaca) optional.insert(optional.end(), {"input", "history"});
  std::erase_if(optional, [&](const std::string& name) { return row.rest().contains(name); });
  for (const auto& [name, value] : row.rest().items()) {
    if (!row.is_set(name) || optional.empty()) continue;
    if (const std::string guess = did_you_mean(name, optional); !guess.empty())
      row.reject_unsupported(
          name, fmt::format("such a row has no field of that name.{} Then name it in data.columns.", guess));
  }
}

LabelledIds read_chat_row(const RowEncoder& encoder, Fields& row, EncoderState& state) {
  const RowRules& rules = encoder.rules;
  const Conversation conversation = read_conversation(row, encoder.format, rules);
  LabelledIds sample = encoder.chat->encode(conversation, state.words, state.notes);
  if (rules.assistant_only_loss || (encoder.format == RowFormat::prompt_messages && rules.completion_only_loss))
    return sample;
  for (size_t turn = 0; turn < conversation.targets.size(); ++turn) {
    if (!conversation.targets[turn] && conversation.messages[turn]["role"] == "assistant")
      refuse(
          "switches the loss of a turn off, but with assistant_only_loss false every token is a target. Set that to "
          "true.");
  }
  sample.labels = sample.ids;
  return sample;
}

// The row under our names, and its format.
std::pair<Fields, RowFormat> open_row(const RowEncoder& encoder, OrderedJson object, DataNotes& notes) {
  if (!encoder.rules.fields.empty()) {
    OrderedJson kept = OrderedJson::object();
    for (const std::string& name : encoder.rules.fields) {
      if (object.contains(name)) kept[name] = object[name];
    }
    if (kept.empty()) refuse("has none of the fields that its entry keeps: {}.", listed(encoder.rules.fields, "and"));
    object = std::move(kept);
  }
  std::optional<RowFormat> known = rename_columns(object, encoder.columns, notes);
  if (encoder.cells_are_text) read_cells(object);
  if (known == RowFormat::prompt_completion && object.contains("prompt") && object["prompt"].is_array())
    known = RowFormat::prompt_messages;
  Fields row(std::move(object), encoder.rules.passed_over);
  const RowFormat format = format_of(row, encoder.format_is_stated ? encoder.format : known, encoder.task);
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
  refuse_weights(row);

  const bool is_stream = format == RowFormat::text && rules.joins_text;
  std::vector<LabelledIds> samples;
  switch (format) {
    case RowFormat::input_ids: samples = read_id_row(row, vocabulary); break;
    case RowFormat::answer: samples.push_back(read_answer_row(row, vocabulary, token_types)); break;
    case RowFormat::text:
      samples.push_back(read_text_row(row, *tokenizer, state.words));
      if (!is_stream) samples.front().labels = samples.front().ids;
      break;
    case RowFormat::prompt_completion:
      samples.push_back(read_completion_row(row, *tokenizer, state.words, rules.completion_only_loss));
      break;
    case RowFormat::messages:
    case RowFormat::sharegpt:
    case RowFormat::alpaca:
    case RowFormat::prompt_messages: samples.push_back(read_chat_row(*this, row, state)); break;
    default:
      if (std::optional<LabelledIds> sample = read_scored_row(*this, row, state)) samples.push_back(std::move(*sample));
  }
  refuse_misspelt_fields(row, format);
  for (const auto& [name, value] : row.rest().items()) {
    if (row.is_set(name)) state.notes.ignore(name);
  }
  if (samples.empty()) return samples;
  // A stream's ids are checked as it is read, since its cache serves models of any vocabulary.
  const Ids& ids = samples.front().ids;
  if (const auto outside = std::ranges::find_if(ids, [&](int32_t id) { return id >= vocabulary; });
      outside != ids.end() && !is_stream) {
    const bool is_start = std::ranges::count(tokenizer->start_tokens(), *outside) > 0;
    refuse("{} the id {}, but the model's vocabulary has only {} entries. Is this the model's tokenizer?",
           is_start ? "the tokenizer's start token has" : "becomes", *outside, vocabulary);
  }
  if (ids.empty() && format == RowFormat::text) samples.clear();
  return samples;
}

}  // namespace shardwise
