#include "data/files/row_formats.h"

#include <algorithm>

#include "runtime/error.h"
#include "runtime/io/text.h"
#include "runtime/kernels.h"

namespace shardwise {
namespace {

// Tables write a column that a row lacks as null.
bool has_field(const Json& row, const char* key) { return row.contains(key) && !row[key].is_null(); }

const std::string& text_at(const Json& row, const char* key, std::string_view within = "") {
  if (!row.contains(key)) refuse("{}{} is missing.", within, key);
  if (!row[key].is_string()) refuse("{}{} is {}, but it must be a string.", within, key, shown(row[key]));
  return row[key].get_ref<const std::string&>();
}

std::string optional_text(const Json& row, const char* key) { return has_field(row, key) ? text_at(row, key) : ""; }

const Json& list_at(const Json& row, const char* key, const char* members) {
  if (!row.contains(key)) refuse("{} is missing.", key);
  const Json& list = row[key];
  if (!list.is_array() || list.empty()) refuse("{} is {}, but it must be a list of {}.", key, shown(list), members);
  return list;
}

// Each value lies below `limit`, or is `exception`.
Ids ids_at(const Json& row, const char* key, int64_t limit, int32_t exception) {
  Ids ids;
  for (const Json& value : list_at(row, key, "numbers")) {
    const int64_t id = as_integer(value).value_or(-1);
    if ((id < 0 || id >= limit) && id != exception) {
      refuse("{}[{}] is {}, but it must be a whole number from 0 to {}{}.", key, ids.size(), shown(value), limit - 1,
             exception == no_target ? ", or -100 for no target" : "");
    }
    ids.push_back(static_cast<int32_t>(id));
  }
  if (ids.size() != row["input_ids"].size()) {
    refuse("{} has {} values, but input_ids has {}.", key, ids.size(), row["input_ids"].size());
  }
  return ids;
}

LabelledIds without_padding(const Json& row, LabelledIds all) {
  if (!has_field(row, "attention_mask")) return all;
  const Ids mask = ids_at(row, "attention_mask", 2, 0);
  const auto first = std::ranges::find(mask, 1);
  const auto end = std::find(first, mask.end(), 0);
  if (first == mask.end() || std::find(end, mask.end(), 1) != mask.end()) {
    refuse("attention_mask must be one run of ones, with zeros only for padding at its ends.");
  }
  for (Ids* values : {&all.ids, &all.labels}) {
    *values = Ids(values->begin() + (first - mask.begin()), values->begin() + (end - mask.begin()));
  }
  return all;
}

LabelledIds tokenised_row(const Json& row, int64_t vocabulary) {
  const Ids ids = ids_at(row, "input_ids", vocabulary, 0);
  return without_padding(row, {ids, has_field(row, "labels") ? ids_at(row, "labels", vocabulary, no_target) : ids});
}

int64_t position_at(const Json& row, const char* key, int64_t first, int64_t end) {
  if (!has_field(row, key)) refuse("{} is missing. A row has both start_positions and end_positions, or neither.", key);
  const int64_t position = as_integer(row[key]).value_or(-1);
  if (position < first || position >= end) {
    refuse("{} is {}, but it must be a whole number from {} to {}. A row without an answer has 0 in both.", key,
           shown(row[key]), first, end - 1);
  }
  return position;
}

LabelledIds answer_row(const Json& row, int64_t vocabulary, int64_t token_types) {
  LabelledIds all{ids_at(row, "input_ids", vocabulary, 0)};
  all.labels = has_field(row, "token_type_ids") ? ids_at(row, "token_type_ids", token_types, 0) : Ids(all.ids.size());
  if (has_field(row, "attention_mask") && ids_at(row, "attention_mask", 2, 0).front() == 0) {
    refuse("attention_mask starts with 0, but positions count from the first token. Pad on the right, or not at all.");
  }
  all = without_padding(row, all);
  const bool known = has_field(row, "start_positions") || has_field(row, "end_positions");
  for (int32_t& label : all.labels) label = label * AnswerLabel::type + (known ? AnswerLabel::known : 0);
  if (!known) return all;
  const int64_t start = position_at(row, "start_positions", 0, std::ssize(all.ids));
  all.labels[start] += AnswerLabel::starts;
  all.labels[position_at(row, "end_positions", start, std::ssize(all.ids))] += AnswerLabel::ends;
  return all;
}

void refuse_tools(const Json& object, const char* key, const std::string& within) {
  if (!has_field(object, key) || object[key].empty() || object[key] == Json("") || object[key] == "[]") return;
  refuse("{}{} is set, but shardwise does not render tools. Bring such rows as input_ids and labels.", within, key);
}

// ShareGPT's words, or transformers'.
void add_messages(std::vector<Message>& messages, const Json& row, const char* key, bool may_be_targets) {
  int index = 0;
  for (const Json& turn : list_at(row, key, "messages")) {
    const std::string within = fmt::format("{}[{}].", key, index++);
    const bool shared = !turn.contains("role") && turn.contains("from");
    refuse_tools(turn, "tool_calls", within);
    std::string role = text_at(turn, shared ? "from" : "role", within);
    if (role == "human" || role == "gpt") role = role == "gpt" ? "assistant" : "user";
    if (role != "system" && role != "user" && role != "assistant") {
      refuse("{}{} is {}, but it must be system, user (or human) or assistant (or gpt).", within,
             shared ? "from" : "role", shown(role));
    }
    if (has_field(turn, "weight") && turn["weight"] != 0 && turn["weight"] != 1) {
      refuse("{}weight is {}, but it must be 0 or 1.", within, shown(turn["weight"]));
    }
    const bool is_target = may_be_targets && role == "assistant" && turn.value("weight", Json()) != 0;
    Message& message =
        messages.emplace_back(Message{role, text_at(turn, shared ? "value" : "content", within), is_target});
    if (has_field(turn, "reasoning_content")) message.reasoning = text_at(turn, "reasoning_content", within);
  }
}

void add_alpaca(std::vector<Message>& messages, const Json& row) {
  if (has_field(row, "history") && !row["history"].empty()) {
    for (const Json& pair : list_at(row, "history", "pairs of strings")) {
      if (!pair.is_array() || pair.size() != 2 || !pair[0].is_string() || !pair[1].is_string()) {
        refuse("history has {}, but it must be a list of pairs of strings.", shown(pair));
      }
      messages.insert(messages.end(), {{"user", pair[0]}, {"assistant", pair[1], true}});
    }
  }
  const std::string& instruction = text_at(row, "instruction");
  const std::string input = optional_text(row, "input");
  messages.push_back({"user", instruction + (instruction.empty() || input.empty() ? "" : "\n\n") + input});
  messages.push_back({"assistant", text_at(row, "output"), true});
}

std::vector<Message> conversation(const Json& row, RowFormat format) {
  refuse_tools(row, "tools", "");
  std::vector<Message> messages;
  if (format == RowFormat::alpaca) {
    add_alpaca(messages, row);
  } else if (format == RowFormat::prompt_messages) {
    add_messages(messages, row, "prompt", false);
    add_messages(messages, row, "completion", true);
  } else {
    add_messages(messages, row, format == RowFormat::sharegpt ? "conversations" : "messages", true);
  }
  const bool has_field = format == RowFormat::alpaca || format == RowFormat::sharegpt;
  if (const std::string system = has_field ? optional_text(row, "system") : ""; !system.empty()) {
    if (messages.front().role != "system") messages.insert(messages.begin(), {"system", system});
    if (messages.front().content != system) refuse("has two different system prompts: the field, and its first turn.");
  }
  return messages;
}

}  // namespace

// Ids are what a row of any other shape has become, and `text` is often what it was made into or from.
RowFormat format_of(const Json& row) {
  if (has_field(row, "input_ids")) return RowFormat::input_ids;
  std::vector<RowFormat> found;
  if (has_field(row, "messages")) found.push_back(RowFormat::messages);
  if (has_field(row, "conversations")) found.push_back(RowFormat::sharegpt);
  if (has_field(row, "instruction") && has_field(row, "output")) found.push_back(RowFormat::alpaca);
  if (has_field(row, "prompt") && has_field(row, "completion")) {
    found.push_back(row["prompt"].is_array() ? RowFormat::prompt_messages : RowFormat::prompt_completion);
  }
  if (found.size() > 1) {
    refuse("can be read as {} and as {}. Set data.format to one of them.", name_of(found[0]), name_of(found[1]));
  }
  if (!found.empty()) return found.front();
  if (has_field(row, "text")) return RowFormat::text;
  std::vector<std::string> keys;
  for (const auto& item : row.items()) {
    if (keys.size() < 8) keys.push_back(shown(item.key()) + (item.value().is_null() ? " (null)" : ""));
  }
  refuse(
      "has {}, but a row needs text, messages, conversations, prompt and completion, instruction and output, or "
      "input_ids.",
      keys.empty() ? "no field" : listed(keys, "and"));
}

LabelledIds RowEncoder::encode(const Json& row, PieceCache& cache) const {
  if (format == RowFormat::input_ids) return tokenised_row(row, vocabulary);
  if (format == RowFormat::answer) return answer_row(row, vocabulary, token_types);
  LabelledIds all;
  if (is_conversation(format)) {
    all = chat->encode(conversation(row, format), cache);
  } else {
    // A prompt is encoded alone, as it will be when the model is used.
    const bool answers = format == RowFormat::prompt_completion;
    const std::string& text = text_at(row, answers ? "prompt" : "text");
    if (text.empty() && !answers) return all;
    tokenizer->encode_start(text, all.ids, cache);
    const auto prompt = std::ssize(all.ids);
    if (answers) tokenizer->encode(text_at(row, "completion"), all.ids, cache);
    const std::optional<int32_t> end = tokenizer->end_token();
    if (end && (!answers || std::ssize(all.ids) <= prompt || all.ids.back() != *end)) all.ids.push_back(*end);
    if (!answers) return all;
    all.labels = all.ids;
    std::fill_n(all.labels.begin(), prompt, no_target);
  }
  if (const auto outside = std::ranges::find_if(all.ids, [&](int32_t id) { return id >= vocabulary; });
      outside != all.ids.end()) {
    refuse("becomes the id {}, but the model's vocabulary has only {} entries. Is this the model's tokenizer?",
           *outside, vocabulary);
  }
  return all;
}

}  // namespace shardwise
