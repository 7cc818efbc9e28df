#include "data/tokenizer/chat.h"

#include <algorithm>
#include <array>
#include <ctime>

#include "data/tokenizer/unicode.h"
#include "runtime/error.h"
#include "runtime/kernels.h"

namespace shardwise {
namespace {

constexpr size_t longest_template = 1 << 20;

bool has(std::string_view text, std::string_view part) { return text.find(part) != std::string_view::npos; }

// The parts of `source` that match. Patterns here mark where those start with \K.
std::vector<std::string_view> matches(std::string_view source, const std::string& expression) {
  return Pattern(expression).matches(source);
}

std::string unescaped(std::string_view literal) {
  std::string text;
  for (size_t at = 0; at < literal.size(); ++at) {
    const bool escape = literal[at] == '\\' && at + 1 < literal.size();
    at += escape ? 1 : 0;
    text += escape && literal[at] == 'n' ? '\n' : literal[at];
  }
  return text;
}

std::string template_of(const Json& settings) {
  Json found = settings.value("chat_template", Json());
  if (found.is_array()) {
    const auto usual = std::ranges::find_if(
        found, [](const Json& entry) { return entry.is_object() && entry.value("name", Json()) == "default"; });
    found = usual == found.end() ? Json() : usual->value("template", Json());
  }
  const std::string source = found.is_string() ? found : "";
  return source.size() <= longest_template ? repaired_utf8(source) : "too long";
}

bool trims(std::string_view source) { return !matches(source, R"(content['"]?\]? *(\| *trim|\.strip\(\)))").empty(); }

// "chatml", "llama3", or nothing if it has markers or logic that neither has.
std::string kind_of(const std::string& source, const Tokenizer& tokenizer) {
  Ids ends = tokenizer.start_tokens();
  ends.push_back(tokenizer.end_token().value_or(-1));
  const bool llama3 = has(source, "<|start_header_id|>");
  const std::string known =
      llama3 ? "<|start_header_id|><|end_header_id|><|eot_id|><|begin_of_text|><|eom_id|><|python_tag|>"
             : "<|im_start|><|im_end|>";
  for (const std::string_view marker : matches(source, R"(<\|\w+\|>)")) {
    if (!has(known, marker) && !has(tokenizer.decode(ends), marker)) return "";
  }
  if (has(source, "think>") && (llama3 || !has(source, "last_query_index"))) return "";
  if (llama3) return "llama3";
  // A system prompt that logic completes, or trimming that may be meant for tool calls alone.
  if (!matches(source, R"(<\|im_start\|>system(\n|\\n)\p{L}((?!<\||\}\}|['"] *[+~])[\s\S])*+(?!<\|im_end))").empty())
    return "";
  if (has(source, "tool_call") && trims(source)) return "";
  return has(source, "<|im_start|>") && !has(source, "strftime_now") ? "chatml" : "";
}

// Python's strip, which also takes the separators U+001C to U+001F.
std::string trimmed(std::string_view text) {
  const auto separator = [](char letter) { return letter >= 0x1c && letter <= 0x1f; };
  for (text = without_leading_space(text); !text.empty() && separator(text.front());)
    text = without_leading_space(text.substr(1));
  for (text = without_trailing_space(text); !text.empty() && separator(text.back());) {
    text = without_trailing_space(text.substr(0, text.size() - 1));
  }
  return std::string(text);
}

std::string without_outer_newlines(std::string text, bool at_end_too) {
  if (at_end_too) text.erase(text.find_last_not_of('\n') + 1);
  return text.erase(0, text.find_first_not_of('\n'));
}

// Qwen3 drops the reasoning before the last question, and gives the last answer a block for it even if it has none.
void place_reasoning(std::vector<Message>& messages) {
  size_t last_question = messages.size() - 1;
  for (size_t index = 0; index < messages.size(); ++index) {
    const Message& message = messages[index];
    if (message.role == "user" &&
        !(message.content.starts_with("<tool_response>") && message.content.ends_with("</tool_response>"))) {
      last_question = index;
    }
  }
  for (size_t index = 0; index < messages.size(); ++index) {
    Message& message = messages[index];
    if (message.role != "assistant") continue;
    std::string reasoning = message.reasoning.value_or("");
    if (!message.reasoning && has(message.content, "</think>")) {
      reasoning = message.content.substr(0, message.content.find("</think>"));
      if (has(reasoning, "<think>")) reasoning.erase(0, reasoning.rfind("<think>") + 7);
      reasoning = without_outer_newlines(reasoning, true);
      message.content = without_outer_newlines(message.content.substr(message.content.rfind("</think>") + 8), false);
    }
    if (index <= last_question || (index + 1 < messages.size() && reasoning.empty())) continue;
    message.content = fmt::format("<think>\n{}\n</think>\n\n{}", without_outer_newlines(reasoning, true),
                                  without_outer_newlines(message.content, false));
  }
}

}  // namespace

ChatTemplate::ChatTemplate(const Tokenizer& tokenizer, const std::string& wanted, const std::string& today)
    : tokenizer_(tokenizer), source_(template_of(tokenizer.settings())) {
  const std::string own = kind_of(source_, tokenizer);
  if (wanted.empty() && own.empty()) {
    refuse(
        "conversations need a chat template, and {}.\nSet it to chatml or llama3, or bring rows of input_ids and "
        "labels.",
        source_.empty() ? "the model has none" : "the model's is neither ChatML nor Llama 3's");
  }
  llama3_ = (wanted.empty() ? own : wanted) == "llama3";
  // Without a token for the usual end of a turn, the end-of-text token takes its place, so that an answer can stop.
  const std::string marker = llama3_ ? "<|eot_id|>" : "<|im_end|>";
  const std::optional<int32_t> end = tokenizer.id_of(marker) ? tokenizer.id_of(marker) : tokenizer.end_token();
  if (!end) refuse("the tokenizer has neither {} nor an end token, so no answer could end.", marker);
  end_token_ = *end;
  const bool is_models_own = own == name() && (tokenizer.id_of(marker).has_value() == has(source_, marker));
  if (wanted.empty() && !is_models_own) {
    refuse("the model's chat template and its tokenizer disagree on {}. Set it to {} for the plain template.", marker,
           name());
  }
  is_models_own ? read_variations(today) : write_source();
}

void ChatTemplate::read_variations(const std::string& today) {
  if (has(source_, "bos_token")) start_ = special_token(tokenizer_.settings(), "bos_token");
  if (has(source_, "<|begin_of_text|>")) start_ = "<|begin_of_text|>";
  if (const auto plain = matches(source_, R"(\A\{\{ "\K[^"]*(?=" \}\}\{% for))"); !plain.empty())
    start_ = unescaped(plain[0]);
  trims_ = trims(source_);
  thinks_ = has(source_, "<think>");

  // A system turn that is all literal text, or a literal that a variable for one starts as.
  const std::string opening =
      llama3_ ? R"(<\|start_header_id\|>system<\|end_header_id\|>(\n|\\n){2})" : R"(<\|im_start\|>system(\n|\\n))";
  for (const std::string& expression :
       {opening + R"(\K((?!\{[{%]|\}\}|['"] *[+~]|<\|)[\s\S])++(?=<\|(im_end|eot_id)\|>))",
        std::string(R"(set \w*system\w* *= *(['"])\K((?!\1)[^\\]|\\.)++(?=\1 *-?%\}))")}) {
    if (const auto found = matches(source_, expression); !found.empty()) default_system_ = unescaped(found[0]);
  }

  const auto knowledge = matches(source_, R"(Cutting Knowledge Date: [\w ]+)");
  if (knowledge.empty()) return;
  uses_today_ = has(source_, "strftime_now");
  const auto stated = matches(source_, R"(set date_string *= *['"]\K[^'"]+)");
  system_preamble_ =
      fmt::format("{}\nToday Date: {}\n\n", knowledge[0], uses_today_ || stated.empty() ? today : stated[0]);
  default_system_ = default_system_.value_or("");
}

void ChatTemplate::write_source() {
  start_ = tokenizer_.decode(tokenizer_.start_tokens());
  if (llama3_ && tokenizer_.id_of("<|begin_of_text|>")) start_ = "<|begin_of_text|>";
  trims_ = llama3_;
  const auto literal = [](const std::string& text) { return Json(repaired_utf8(text)).dump(); };
  const std::string around = header("\1");
  source_ = fmt::format(
      "{{{{ {} }}}}{{% for message in messages %}}{{{{ {} + message['role'] + {} + message['content']{} + {} }}}}"
      "{{% endfor %}}{{% if add_generation_prompt %}}{{{{ {} }}}}{{% endif %}}",
      literal(start_), literal(around.substr(0, around.find('\1'))), literal(around.substr(around.find('\1') + 1)),
      trims_ ? " | trim" : "", literal(tokenizer_.decode({&end_token_, 1}) + (llama3_ ? "" : "\n")),
      literal(header("assistant")));
}

std::string ChatTemplate::header(const std::string& role) const {
  return llama3_ ? "<|start_header_id|>" + role + "<|end_header_id|>\n\n" : "<|im_start|>" + role + "\n";
}

void ChatTemplate::prepare(std::vector<Message>& messages) const {
  expect(!messages.empty(), "a conversation has no message");
  if (default_system_ && messages.front().role != "system")
    messages.insert(messages.begin(), {"system", *default_system_});
  if (trims_) {
    for (Message& message : messages) message.content = trimmed(message.content);
  }
  messages.front().content.insert(0, system_preamble_);
  if (thinks_) place_reasoning(messages);
}

// Up to its end token, which nothing merges across. A token that is part header and part answer is a target.
void ChatTemplate::add_turn(LabelledIds& all, const Message& message, PieceCache& cache) const {
  const std::string opening = (all.ids.empty() ? start_ : (llama3_ ? "" : "\n")) + header(message.role);
  Ids alone;
  Ids turn;
  tokenizer_.encode(opening, alone, cache);
  tokenizer_.encode(opening + message.content, turn, cache);
  turn.push_back(end_token_);
  const auto answer = message.is_target ? std::ranges::mismatch(turn, alone).in1 : turn.end();
  all.ids.insert(all.ids.end(), turn.begin(), turn.end());
  all.labels.insert(all.labels.end(), answer - turn.begin(), no_target);
  all.labels.insert(all.labels.end(), answer, turn.end());
}

LabelledIds ChatTemplate::encode(std::vector<Message> messages, PieceCache& cache) const {
  prepare(messages);
  LabelledIds all;
  for (const Message& message : messages) add_turn(all, message, cache);
  if (!llama3_) tokenizer_.encode("\n", all.ids, cache);
  all.labels.resize(all.ids.size(), no_target);
  return all;
}

Ids ChatTemplate::prompt(std::vector<Message> messages) const {
  prepare(messages);
  messages.push_back({"assistant"});
  PieceCache cache;
  LabelledIds all;
  for (const Message& message : messages) add_turn(all, message, cache);
  all.ids.pop_back();
  return all.ids;
}

std::string ChatTemplate::fingerprint() const {
  return fmt::format("{} {} {} {}", end_token_, start_, system_preamble_, source_);
}

std::string todays_date() {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  std::array<char, 32> text{};
  std::strftime(text.data(), text.size(), "%d %b %Y", ::localtime_r(&now, &local));
  return text.data();
}

}  // namespace shardwise
