#include "data/rows/formats.h"

#include <algorithm>

#include "data/rows/column_advice.h"
#include "runtime/error.h"
#include "runtime/io/text.h"

namespace shardwise {
namespace {

void refuse_other_kinds_of_training(const Fields& row) {
  constexpr std::array preferences{"chosen", "rejected", "preferred_output", "non_preferred_output"};
  constexpr std::array media{"image", "images", "video", "videos", "audio", "audios", "pixel_values", "input_features"};
  for (const auto& [name, value] : row.rest().items()) {
    if (!row.is_set(name)) continue;
    // The prefixes take in such fields as rejected_response and chosen_input_ids. A flag or a score is no answer.
    const auto starts_name = [&key = name](const char* prefix) { return key.starts_with(prefix); };
    if ((value.is_string() || value.is_structured()) && std::ranges::any_of(preferences, starts_name))
      row.reject_unsupported(
          name, "shardwise does not train on preferences (DPO). Make the better answer the row's last turn.");
    if (std::ranges::count(media, name) > 0) row.reject_unsupported(name, "shardwise trains on text alone.");
  }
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
  std::vector<std::string> keys;
  for (const auto& [name, value] : row.rest().items()) {
    if (keys.size() < 8) keys.push_back(shown(name) + (value.is_null() ? " (null)" : ""));
  }
  refuse(
      "has {}, but a row needs text, messages, conversations, prompt and completion, instruction and output, or "
      "input_ids.{}",
      keys.empty() ? "no field" : listed(keys, "and"), advise_on_columns(row.rest()));
}

}  // namespace

RowFormat format_of(Fields& row, std::optional<RowFormat> stated) {
  row.fold_case_unless_any_of({"input_ids", "text", "messages", "conversations", "completion", "output"});
  refuse_other_kinds_of_training(row);
  const RowFormat format = stated ? *stated : format_by_fields(row);
  if (format != RowFormat::text && format != RowFormat::answer) refuse_bad_rating(row);
  return format;
}

}  // namespace shardwise
