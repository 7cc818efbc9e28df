#include "data/rows/formats.h"

#include <algorithm>

#include "data/rows/column_advice.h"
#include "runtime/error.h"
#include "runtime/io/text.h"

namespace shardwise {
namespace {

void refuse_media(const Fields& row) {
  constexpr std::array media{"image", "images", "video", "videos", "audio", "audios", "pixel_values", "input_features"};
  for (const char* name : media) {
    if (row.is_set(name)) row.reject_unsupported(name, "shardwise trains on text alone.");
  }
}

void refuse_preferences(const Fields& row) {
  constexpr std::array preferences{"chosen", "rejected", "preferred_output", "non_preferred_output"};
  for (const auto& [name, value] : row.rest().items()) {
    // The prefixes take in such fields as rejected_response and chosen_input_ids. A flag or a score is no answer.
    const auto starts_name = [&key = name](const char* prefix) { return key.starts_with(prefix); };
    if (row.is_set(name) && (value.is_string() || value.is_structured()) &&
        std::ranges::any_of(preferences, starts_name))
      row.reject_unsupported(name,
                             "this run's task does not train on preferences. For DPO set task to dpo, and for a "
                             "reward model to reward.");
  }
}

std::string list_fields(const Fields& row) {
  std::vector<std::string> keys;
  for (const auto& [name, value] : row.rest().items()) {
    if (keys.size() < 8) keys.push_back(shown(name) + (value.is_null() ? " (null)" : ""));
  }
  return keys.empty() ? "no field" : listed(keys, "and");
}

bool has_label(const Fields& row) {
  return row.peek("label") != nullptr || (row.peek("labels") != nullptr && !row.peek("labels")->is_array());
}

// For a row that the run's task cannot take.
std::string advise_on_task(const Fields& row) {
  const auto has = [&](const char* name) { return row.peek(name) != nullptr; };
  const bool has_text = has("text") || has("messages") || has("input_ids");
  if (has("start_positions")) return "\nSuch rows are for the task question_answering.";
  if (has_text && has_label(row)) return "\nSuch rows are for the task classification.";
  if (has_text || has("conversations") || has("completion") || has("output"))
    return "\nSuch rows are for the task causal_lm.";
  return "\nSay in data.columns which of its fields stands for which of those.";
}

RowFormat pair_format(const Fields& row, RowTask task) {
  if (row.peek("chosen_ids") != nullptr || row.peek("chosen_input_ids") != nullptr) {
    if (task == RowTask::dpo && row.peek("prompt_ids") == nullptr)
      refuse("has no prompt_ids, which the task dpo needs. Ids that include their prompt are for the task reward.");
    return RowFormat::pair_ids;
  }
  const OrderedJson* chosen = row.peek("chosen");
  if (chosen == nullptr || row.peek("rejected") == nullptr)
    refuse("has {}, but the task {} needs chosen and rejected.{}", list_fields(row),
           task == RowTask::dpo ? "dpo" : "reward", advise_on_task(row));
  const bool has_turns = !chosen->is_string() || (row.peek("prompt") != nullptr && !row.peek("prompt")->is_string());
  return has_turns ? RowFormat::pair_messages : RowFormat::pair_text;
}

// A row without a label can still get a prediction.
RowFormat labelled_format(const Fields& row) {
  if (row.peek("input_ids") != nullptr && row.peek("start_positions") == nullptr) return RowFormat::labelled_ids;
  if (row.peek("messages") != nullptr) return RowFormat::labelled_messages;
  if (row.peek("text") != nullptr) return RowFormat::labelled_text;
  refuse("has {}, but the task classification needs text, messages or input_ids, and label.{}", list_fields(row),
         advise_on_task(row));
}

// KTO's rows rate their answer. In a row of text, a label is what a classifier would learn.
void refuse_bad_rating(Fields& row) {
  for (const char* name : {"label", "kto_tag"}) {
    if (row.peek(name) == nullptr || !row.peek(name)->is_boolean()) continue;
    if (*row.peek(name) == false)
      row.reject_unsupported(name,
                             "shardwise would train on this bad answer as on a good one (KTO). Remove such rows.");
    row.take(name);
  }
}

// Ids are what a row of any other shape has become, and `text` is often what it was made into or from.
RowFormat format_by_fields(const Fields& row) {
  const auto has = [&](const char* name) { return row.peek(name) != nullptr; };
  if (has("input_ids")) return RowFormat::input_ids;
  std::vector<RowFormat> found;
  if (has("messages")) found.push_back(RowFormat::messages);
  if (has("conversations")) found.push_back(RowFormat::sharegpt);
  if (has("instruction") && has("output")) found.push_back(RowFormat::alpaca);
  if (has("prompt") && has("completion"))
    found.push_back(row.peek("prompt")->is_array() ? RowFormat::prompt_messages : RowFormat::prompt_completion);
  if (found.size() > 1)
    refuse("can be read as {} and as {}. Set data.format to one of them.", name_of(found[0]), name_of(found[1]));
  if (!found.empty()) return found.front();
  if (has("text")) return RowFormat::text;
  refuse(
      "has {}, but a row needs text, messages, conversations, prompt and completion, instruction and output, or "
      "input_ids.{}",
      list_fields(row), advise_on_columns(row.rest()));
}

}  // namespace

RowFormat format_of(Fields& row, std::optional<RowFormat> stated, RowTask task) {
  if (task == RowTask::tokens) {
    row.fold_case_unless_any_of({"input_ids", "text", "messages", "conversations", "completion", "output"});
  } else {
    row.fold_case_unless_any_of({});
  }
  refuse_media(row);
  if (task == RowTask::dpo || task == RowTask::reward) return pair_format(row, task);
  refuse_preferences(row);
  if (task == RowTask::classification) return labelled_format(row);
  const RowFormat format = stated ? *stated : format_by_fields(row);
  if (is_tokenised(format) && has_label(row) &&
      (row.peek("label") == nullptr || (!row.peek("label")->is_structured() && !row.peek("label")->is_boolean())))
    row.reject_unsupported(row.peek("label") != nullptr ? "label" : "labels",
                           "one label for a row is for the task classification.");
  if (format != RowFormat::text && format != RowFormat::answer) refuse_bad_rating(row);
  return format;
}

}  // namespace shardwise
