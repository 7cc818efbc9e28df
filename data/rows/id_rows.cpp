#include "data/rows/id_rows.h"

#include <algorithm>

#include "data/rows/formats.h"
#include "runtime/error.h"
#include "runtime/kernels.h"

namespace shardwise {
namespace {

// Each value lies below `limit`, or is `exception`. A mask may be written with false and true.
Ids take_numbers(Fields& row, const char* name, int64_t limit, int32_t exception = 0) {
  Ids numbers;
  for (const OrderedJson& value : row.take_list(name, "numbers")) {
    const int64_t number = value.is_boolean() && limit == 2 ? int64_t{value == true} : as_integer(value).value_or(-1);
    if ((number < 0 || number >= limit) && number != exception) {
      refuse("{}[{}] is {}, but it must be a whole number from 0 to {}{}.", name, numbers.size(), shown(value),
             limit - 1, exception == no_target ? ", or -100 for no target" : "");
    }
    numbers.push_back(static_cast<int32_t>(number));
  }
  return numbers;
}

// A field with a number for each token. Empty if it is missing.
Ids take_per_token(Fields& row, const char* name, const Ids& ids, int64_t limit, int32_t exception = 0) {
  if (row.peek(name) == nullptr) return {};
  Ids numbers = take_numbers(row, name, limit, exception);
  if (numbers.size() != ids.size()) refuse("{} has {} values, but input_ids has {}.", name, numbers.size(), ids.size());
  return numbers;
}

// Returns the range of the tokens that are not padding.
std::pair<int64_t, int64_t> take_unpadded(Fields& row, const Ids& ids) {
  const Ids mask = take_per_token(row, "attention_mask", ids, 2);
  if (mask.empty()) return {0, std::ssize(ids)};
  const auto first = std::ranges::find(mask, 1);
  const auto end = std::find(first, mask.end(), 0);
  if (first == mask.end() || std::find(end, mask.end(), 1) != mask.end())
    refuse("attention_mask must be one run of ones, with zeros only for padding at its ends.");
  return {first - mask.begin(), end - mask.begin()};
}

// Returns where each of the sequences between `first` and `end` starts, and `end`.
std::vector<int64_t> take_sequences(Fields& row, const Ids& ids, int64_t first, int64_t end) {
  std::vector<int64_t> by_positions{first};
  const Ids positions = take_per_token(row, "position_ids", ids, INT32_MAX);
  for (int64_t at = first + 1; at < end && !positions.empty(); ++at) {
    if (positions[at] == 0) {
      by_positions.push_back(at);
    } else if (positions[at] != positions[at - 1] + 1) {
      refuse("position_ids[{}] is {} after {}, but positions must rise by one, or start again at 0.", at, positions[at],
             positions[at - 1]);
    }
  }
  if (!positions.empty() && positions[first] != 0)
    refuse("position_ids[{}] is {}, but a sequence starts at position 0.", first, positions[first]);
  by_positions.push_back(end);
  if (row.peek("seq_lengths") == nullptr) return by_positions;

  std::vector<int64_t> by_lengths{first};
  for (const int32_t length : take_numbers(row, "seq_lengths", INT32_MAX)) {
    if (length > 0) by_lengths.push_back(by_lengths.back() + length);
  }
  if (by_lengths.back() != end)
    refuse("seq_lengths add up to {}, but the row has {} tokens.", by_lengths.back() - first, end - first);
  if (!positions.empty() && by_lengths != by_positions)
    refuse("seq_lengths and position_ids disagree on where its sequences start.");
  return by_lengths;
}

LabelledIds part_of(const LabelledIds& all, int64_t first, int64_t end) {
  return {{all.ids.begin() + first, all.ids.begin() + end}, {all.labels.begin() + first, all.labels.begin() + end}};
}

int64_t take_position(Fields& row, const char* name, int64_t first, int64_t end) {
  if (row.peek(name) == nullptr)
    refuse("{} is missing. A row has both start_positions and end_positions, or neither.", name);
  const int64_t position = as_integer(*row.peek(name)).value_or(-1);
  if (position < first || position >= end)
    row.reject(name, fmt::format("it must be a whole number from {} to {}. A row without an answer has 0 in both.",
                                 first, end - 1));
  row.take(name);
  return position;
}

}  // namespace

std::vector<LabelledIds> read_id_row(Fields& row, int64_t vocabulary) {
  for (const char* name : {"shift_labels", "target_ids", "decoder_input_ids"}) {
    if (row.is_set(name)) row.reject_unsupported(name, "targets must come as labels, which line up with input_ids.");
  }
  for (const char* name : {"cu_seqlens", "cu_seq_lens_q", "seq_start_id", "segment_ids"}) {
    if (row.is_set(name))
      row.reject_unsupported(name, "a packed row must show its sequences by position_ids or seq_lengths.");
  }
  LabelledIds all{take_numbers(row, "input_ids", vocabulary)};
  all.labels = take_per_token(row, "labels", all.ids, vocabulary, no_target);
  if (all.labels.empty()) all.labels = all.ids;
  for (const char* name : {"completion_mask", "assistant_masks", "assistant_mask", "loss_mask"}) {
    const Ids mask = take_per_token(row, name, all.ids, 2);
    for (size_t at = 0; at < mask.size(); ++at) all.labels[at] = mask[at] == 0 ? no_target : all.labels[at];
  }
  const auto [first, end] = take_unpadded(row, all.ids);
  const std::vector<int64_t> starts = take_sequences(row, all.ids, first, end);
  std::vector<LabelledIds> samples;
  for (size_t at = 0; at + 1 < starts.size(); ++at) samples.push_back(part_of(all, starts[at], starts[at + 1]));
  return samples;
}

Ids take_ids(Fields& row, const char* name, int64_t vocabulary) { return take_numbers(row, name, vocabulary); }

TypedIds read_typed_ids(Fields& row, int64_t vocabulary, int64_t token_types) {
  LabelledIds all{take_numbers(row, "input_ids", vocabulary)};
  if (token_types > 0) all.labels = take_per_token(row, "token_type_ids", all.ids, token_types);
  all.labels.resize(all.ids.size());
  const auto [first, end] = take_unpadded(row, all.ids);
  all = part_of(all, first, end);
  return {std::move(all.ids), std::move(all.labels)};
}

LabelledIds read_answer_row(Fields& row, int64_t vocabulary, int64_t token_types) {
  LabelledIds all{take_numbers(row, "input_ids", vocabulary)};
  all.labels = take_per_token(row, "token_type_ids", all.ids, token_types);
  all.labels.resize(all.ids.size());
  const auto [first, end] = take_unpadded(row, all.ids);
  if (first > 0)
    refuse("attention_mask starts with 0, but positions count from the first token. Pad on the right, or not at all.");
  all = part_of(all, 0, end);
  const bool known = row.peek("start_positions") != nullptr || row.peek("end_positions") != nullptr;
  for (int32_t& label : all.labels) label = label * AnswerLabel::type + (known ? AnswerLabel::known : 0);
  if (!known) return all;
  const int64_t start = take_position(row, "start_positions", 0, end);
  all.labels[start] += AnswerLabel::starts;
  all.labels[take_position(row, "end_positions", start, end)] += AnswerLabel::ends;
  return all;
}

}  // namespace shardwise
