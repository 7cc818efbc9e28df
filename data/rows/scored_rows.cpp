#include "data/rows/scored_rows.h"

#include <algorithm>
#include <array>
#include <bit>
#include <cmath>

#include "data/rows/conversation.h"
#include "data/rows/id_rows.h"
#include "data/tokenizer/unicode.h"
#include "runtime/error.h"
#include "runtime/io/hash.h"
#include "runtime/io/text.h"

namespace shardwise {
namespace {

constexpr std::array pair_names{"chosen", "rejected"};

struct Pair {
  std::array<Ids, 2> rows{};  // each with the prompt
  int64_t prompt = 0;         // tokens
};

LabelledIds with_header(ScoredSample::Value kind, uint64_t bits) {
  const auto halves = std::bit_cast<std::array<int32_t, 2>>(bits);
  return {{static_cast<int32_t>(kind), 0}, {halves[0], halves[1]}};
}

LabelledIds with_number(Fields& row, const char* name) {
  constexpr double largest = 1e30;
  const OrderedJson& value = *row.peek(name);
  if (!value.is_boolean() && (!value.is_number() || !(std::abs(value.get<double>()) < largest)))
    row.reject(name, "it must be a number.");
  const double number = value.is_boolean() ? static_cast<double>(value == true) : value.get<double>();
  row.take(name);
  return with_header(ScoredSample::Value::number, std::bit_cast<uint64_t>(number));
}

// A token may merge across the prompt's end, and the answers then start before it.
void find_prompt(Pair& pair, const Ids& prompt) {
  pair.prompt = std::ssize(prompt);
  for (const Ids& row : pair.rows)
    pair.prompt = std::min<int64_t>(pair.prompt, std::ranges::mismatch(prompt, row).in1 - prompt.begin());
}

Pair read_id_pair(Fields& row, int64_t vocabulary) {
  const Ids prompt = row.is_set("prompt_ids") ? take_ids(row, "prompt_ids", vocabulary) : Ids{};
  Pair pair{{prompt, prompt}, std::ssize(prompt)};
  for (size_t side = 0; side < 2; ++side) {
    const std::string older = std::string(pair_names.at(side)) + "_input_ids";
    const std::string name = row.peek(older) != nullptr ? older : std::string(pair_names.at(side)) + "_ids";
    if (const std::string mask = std::string(pair_names.at(side)) + "_attention_mask"; row.is_set(mask)) {
      if (std::count(row.peek(mask)->begin(), row.peek(mask)->end(), 0) > 0)
        row.reject(mask, "pairs must come without padding.");
      row.take(mask);
    }
    std::ranges::copy(take_ids(row, name.c_str(), vocabulary), std::back_inserter(pair.rows.at(side)));
  }
  return pair;
}

// As TRL's extract_prompt: up to the first character that differs, less a space before it.
std::string common_start(const std::string& one, const std::string& other) {
  auto end = static_cast<size_t>(std::ranges::mismatch(one, other).in1 - one.begin());
  const bool differs = end < std::min(one.size(), other.size());
  if (!differs && end > 0) --end;
  while (end > 0 && is_continuation(one[end])) --end;
  return one.substr(0, differs && end > 0 && one[end - 1] == ' ' ? end - 1 : end);
}

Pair read_text_pair(Fields& row, const Tokenizer& tokenizer, WordCache& words) {
  for (const char* name : {"system", "tools"}) {
    if (row.is_set(name))
      row.reject_unsupported(
          name, "a pair of strings gets no chat template. Write prompt, chosen and rejected as lists of messages.");
  }
  const bool has_prompt = row.is_set("prompt");
  const std::string prompt = row.take_text_or_empty("prompt");
  const std::array texts{prompt + row.take_text("chosen"), prompt + row.take_text("rejected")};
  Pair pair;
  for (size_t side = 0; side < 2; ++side) {
    Ids& ids = pair.rows.at(side);
    tokenizer.encode_start(texts.at(side), ids, words);
    const std::optional<int32_t> end = tokenizer.end_token();
    const bool has_answer = texts.at(side).size() > prompt.size();
    if (end && (!has_answer || ids.empty() || ids.back() != *end)) ids.push_back(*end);
  }
  Ids start;
  tokenizer.encode_start(has_prompt ? prompt : common_start(texts[0], texts[1]), start, words);
  find_prompt(pair, start);
  return pair;
}

// A string is one turn of the `role`, and an object is one turn too.
OrderedJson take_turns(Fields& row, const char* name, const char* role) {
  if (row.peek(name)->is_string()) return OrderedJson::array({{{"role", role}, {"content", row.take_text(name)}}});
  if (row.peek(name)->is_object()) return OrderedJson::array({row.take(name).value_or(OrderedJson())});
  return row.take_list(name, "messages");
}

// Many data sets repeat the prompt: once as a string, and once at the start of both lists. That string is ignored.
OrderedJson take_prompt_turns(Fields& row, std::array<OrderedJson, 2>& answers) {
  const bool start_alike = answers[0].size() > 1 && answers[1].size() > 1 && answers[0].front() == answers[1].front();
  if (row.is_set("prompt") && !(start_alike && row.peek("prompt")->is_string()))
    return take_turns(row, "prompt", "user");
  OrderedJson prompt = OrderedJson::array();
  while (answers[0].size() > 1 && answers[1].size() > 1 && answers[0].front() == answers[1].front()) {
    prompt.push_back(answers[0].front());
    for (OrderedJson& answer : answers) answer.erase(0);
  }
  return prompt;
}

Pair read_chat_pair(const RowEncoder& encoder, Fields& row, EncoderState& state) {
  std::array answers{take_turns(row, "chosen", "assistant"), take_turns(row, "rejected", "assistant")};
  const OrderedJson prompt = take_prompt_turns(row, answers);
  const bool is_dpo = encoder.task == RowTask::dpo;
  if (is_dpo && prompt.empty()) refuse("has no prompt, and chosen and rejected do not begin with the same turn.");
  OrderedJson common = OrderedJson::object();
  for (const char* name : {"system", "tools", "documents", "functions", "chat_template_kwargs"}) {
    if (std::optional<OrderedJson> value = row.take(name)) common[name] = std::move(*value);
  }
  Pair pair;
  for (size_t side = 0; side < 2; ++side) {
    Fields fields(common, row.passed_over());
    const Conversation whole = join_turns(fields, prompt, pair_names.at(side), answers.at(side), encoder.rules);
    pair.rows.at(side) = encoder.chat->encode(whole, state.words, state.notes).ids;
  }
  if (!is_dpo) return pair;
  Fields fields(common, row.passed_over());
  find_prompt(pair, encoder.chat->prompt(join_turns(fields, prompt, "", OrderedJson::array(), encoder.rules),
                                         state.words, state.notes));
  return pair;
}

void check_may_cut(const RowEncoder& encoder, int64_t tokens, const char* consequence) {
  if (encoder.may_cut) return;
  refuse("has {} tokens, but the model's context is {}.\nTo {}, set data.sequence_length to {}.", format_count(tokens),
         format_count(encoder.row_length), consequence, encoder.row_length);
}

// transformers scores a row at its last token that is no padding. No later token changes that score.
void drop_trailing_padding(Ids& ids, std::optional<int32_t> padding) {
  while (ids.size() > 1 && ids.back() == padding) ids.pop_back();
}

// As in TRL, DPO cuts rows and leaves out a pair without room for its answers. A reward model takes whole rows or none.
bool fit_to_length(const RowEncoder& encoder, Pair& pair, DataNotes& notes) {
  const bool is_dpo = encoder.task == RowTask::dpo;
  if (const int64_t excess = pair.prompt - encoder.rules.prompt_tokens; excess > 0) {
    for (Ids& ids : pair.rows) ids.erase(ids.begin(), ids.begin() + excess);
    pair.prompt -= excess;
  }
  const int64_t most = encoder.row_length + (is_dpo ? 1 : 0);
  const int64_t longest = std::max(std::ssize(pair.rows[0]), std::ssize(pair.rows[1]));
  if (longest <= most) return true;
  check_may_cut(encoder, longest, is_dpo ? "cut such rows, and lose their ends" : "leave such pairs out");
  const bool stays = is_dpo && pair.prompt < most;
  ++(stays ? notes.cut_rows : notes.dropped_rows);
  for (Ids& ids : pair.rows) ids.resize(std::min(std::ssize(ids), most));
  return stays;
}

std::optional<LabelledIds> read_pair(const RowEncoder& encoder, Fields& row, EncoderState& state) {
  Pair pair;
  switch (encoder.format) {
    case RowFormat::pair_ids: pair = read_id_pair(row, encoder.vocabulary); break;
    case RowFormat::pair_text: pair = read_text_pair(row, *encoder.tokenizer, state.words); break;
    default: pair = read_chat_pair(encoder, row, state);
  }
  const bool is_dpo = encoder.task == RowTask::dpo;
  LabelledIds sample =
      !is_dpo && row.is_set("margin") ? with_number(row, "margin") : with_header(ScoredSample::Value::number, 0);
  if (!fit_to_length(encoder, pair, state.notes)) return std::nullopt;
  for (int32_t side = 0; side < 2; ++side) {
    Ids& ids = pair.rows.at(side);
    if (std::ssize(ids) <= (is_dpo ? std::max<int64_t>(1, pair.prompt) : 0))
      refuse("{} has no token to score.", pair_names.at(side));
    drop_trailing_padding(ids, encoder.padding);
    for (int64_t at = 0; at < std::ssize(ids); ++at) {
      sample.ids.push_back(ids[at]);
      sample.labels.push_back(side * ScoredSample::is_second +
                              (is_dpo && at >= pair.prompt ? ScoredSample::is_target : 0));
    }
  }
  return sample;
}

// The tokenizers library's `longest_first`.
void cut_longest_first(std::vector<Ids>& texts, int64_t room) {
  if (texts.size() == 1) return texts[0].resize(room);
  const bool first_is_longer = texts[0].size() > texts[1].size();
  Ids& shorter = texts[first_is_longer ? 1 : 0];
  shorter.resize(std::min(std::ssize(shorter), room / 2));
  texts[first_is_longer ? 0 : 1].resize(room - shorter.size());
}

TypedIds read_labelled_text(const RowEncoder& encoder, Fields& row, EncoderState& state) {
  const Tokenizer& tokenizer = *encoder.tokenizer;
  std::vector<Ids> texts(1);
  tokenizer.encode(row.take_text("text"), texts[0], state.words);
  if (const std::string second = row.take_text_or_empty("text_pair"); !second.empty())
    tokenizer.encode(second, texts.emplace_back(), state.words);
  TypedIds all = tokenizer.with_special_tokens(texts);
  const int64_t excess = std::ssize(all.ids) - encoder.row_length;
  const int64_t room = std::ssize(texts.front()) + (texts.size() > 1 ? std::ssize(texts.back()) : 0) - excess;
  if (excess <= 0 || room < 1 || !encoder.may_cut) return all;
  ++state.notes.cut_rows;
  cut_longest_first(texts, room);
  return tokenizer.with_special_tokens(texts);
}

LabelledIds take_label(Fields& row, DataNotes& notes) {
  const char* name = row.peek("label") != nullptr ? "label" : "labels";
  if (!row.is_set(name)) {
    ++notes.labels.missing;
    return with_header(ScoredSample::Value::none, 0);
  }
  const OrderedJson value = *row.peek(name);
  if (value.is_structured()) {
    row.reject(name,
               "a row has one label, as a number or a name. shardwise has no multi-label classification, and a "
               "label for each token is for the task causal_lm.");
  }
  if (value.is_string()) {
    const std::string label(without_trailing_space(without_leading_space(row.take_text(name))));
    notes.labels.names.insert(label);
    if (notes.labels.names.size() > most_classes)
      refuse("the labels have more than {} names.", format_count(most_classes));
    return with_header(ScoredSample::Value::name, Hash::short_digest(label));
  }
  LabelledIds sample = with_number(row, name);
  notes.labels.add_number(value.is_boolean() ? static_cast<double>(value == true) : value.get<double>());
  return sample;
}

LabelledIds read_labelled(const RowEncoder& encoder, Fields& row, EncoderState& state) {
  TypedIds tokens;
  if (encoder.format == RowFormat::labelled_text) {
    tokens = read_labelled_text(encoder, row, state);
  } else if (encoder.format == RowFormat::labelled_ids) {
    tokens = read_typed_ids(row, encoder.vocabulary, encoder.token_types);
  } else {
    Conversation conversation = read_conversation(row, RowFormat::messages, encoder.rules);
    conversation.targets.assign(conversation.targets.size(), false);
    tokens.ids = encoder.chat->encode(conversation, state.words, state.notes).ids;
  }
  if (tokens.ids.empty()) refuse("has no token to classify.");
  if (std::ssize(tokens.ids) > encoder.row_length) {
    check_may_cut(encoder, std::ssize(tokens.ids), "cut such rows, and lose their ends");
    ++state.notes.cut_rows;
    tokens.ids.resize(encoder.row_length);
  }
  drop_trailing_padding(tokens.ids, encoder.padding);
  tokens.types.resize(tokens.ids.size());
  LabelledIds sample = take_label(row, state.notes);
  sample.ids.insert(sample.ids.end(), tokens.ids.begin(), tokens.ids.end());
  for (const int32_t type : tokens.types) {
    if (encoder.token_types > 0 && (type < 0 || type >= encoder.token_types))
      refuse("gets the token type {}, but the model's type_vocab_size is {}.", type, encoder.token_types);
    sample.labels.push_back(encoder.token_types > 0 ? type * ScoredSample::type : 0);
  }
  return sample;
}

}  // namespace

std::optional<LabelledIds> read_scored_row(const RowEncoder& encoder, Fields& row, EncoderState& state) {
  if (encoder.task == RowTask::classification) return read_labelled(encoder, row, state);
  return read_pair(encoder, row, state);
}

}  // namespace shardwise
