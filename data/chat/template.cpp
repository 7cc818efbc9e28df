#include "data/chat/template.h"

#include <algorithm>
#include <array>
#include <ctime>

#include "data/tokenizer/tokenizer_config.h"
#include "data/tokenizer/unicode.h"
#include "runtime/error.h"
#include "runtime/io/hash.h"
#include "runtime/io/text.h"
#include "runtime/kernels.h"

namespace shardwise {

// A widespread way to write a turn: opening + role + after_role + content + closing + separator.
struct ChatForm {
  std::string_view name;
  std::string_view opening;
  std::string_view after_role;
  std::string_view closing;
  std::string_view separator;
  bool trims;
};

namespace {

constexpr size_t longest_template = 1 << 20;
constexpr std::array chat_forms{
    ChatForm{"chatml", "<|im_start|>", "\n", "<|im_end|>", "\n", false},
    ChatForm{"llama3", "<|start_header_id|>", "<|end_header_id|>\n\n", "<|eot_id|>", "", true}};
constexpr const char* trial_question = "Ready?";

bool is_token(const Tokenizer& tokenizer, std::string_view marker) {
  const AddedToken* token = tokenizer.added(marker);
  return token != nullptr && !token->strips_left && !token->strips_right;
}

std::string texts_of(const Tokenizer& tokenizer, const Ids& ids) {
  std::string text;
  for (const int32_t id : ids) text += tokenizer.text_of(id);
  return text;
}

// Without a token for the form's closing, the end-of-text token takes its place, so that an answer can stop.
std::string plain_source(const ChatForm& form, const Tokenizer& tokenizer) {
  const std::optional<int32_t> end = tokenizer.end_token();
  if (!is_token(tokenizer, form.closing) && !end)
    refuse("the tokenizer has neither {} nor an end token, so no answer could end.", form.closing);
  const std::string closing =
      is_token(tokenizer, form.closing) ? std::string(form.closing) : tokenizer.text_of(end.value_or(0));
  const std::string llama_start = "<|begin_of_text|>";
  const std::string start = form.name == "llama3" && is_token(tokenizer, llama_start)
                                ? llama_start
                                : texts_of(tokenizer, tokenizer.start_tokens());
  const auto literal = [](std::string_view text) { return json_text(text); };
  return fmt::format(
      "{{{{ {} }}}}{{% for message in messages %}}{{{{ {} + message['role'] + {} + message['content']{} + {} }}}}"
      "{{% endfor %}}{{% if add_generation_prompt %}}{{{{ {} }}}}{{% endif %}}",
      literal(start), literal(form.opening), literal(form.after_role), form.trims ? " | trim" : "",
      literal(closing + std::string(form.separator)),
      literal(fmt::format("{}assistant{}", form.opening, form.after_role)));
}

// What transformers hands to every template.
Json special_token_variables(const Tokenizer& tokenizer) {
  Json variables = special_tokens_in(tokenizer.config());
  if (const std::optional<int32_t> end = tokenizer.end_token()) variables.emplace("eos_token", tokenizer.text_of(*end));
  if (!tokenizer.start_tokens().empty()) variables.emplace("bos_token", texts_of(tokenizer, tokenizer.start_tokens()));
  return variables;
}

// Its text is a list of parts, which every template gets in the form that it takes.
OrderedJson turn_of(const char* role, const std::string& text) {
  return {{"role", role}, {"content", OrderedJson::array({{{"type", "text"}, {"text", text}}})}};
}

}  // namespace

ChatTemplate::ChatTemplate(const Tokenizer& tokenizer, const ChatChoice& choice)
    : tokenizer_(tokenizer.with_end_token_added()) {
  if (const auto* form = std::ranges::find(chat_forms, choice.name, &ChatForm::name); form != chat_forms.end()) {
    const std::string plain = plain_source(*form, tokenizer_);
    if (choice.earlier_source == plain || !adopt_own_if_alike(*form, choice)) adopt({{"default", plain}}, choice);
  } else if (!choice.name.empty()) {
    if (!is_regular_file(Path(choice.name)))
      refuse("it must be chatml, llama3 or the path of a Jinja file, and there is no such file.");
    adopt({{"default", read_text(choice.name)}}, choice);
  } else {
    std::map<std::string, std::string> own = chat_templates_in(tokenizer_.config());
    if (!own.contains("default")) {
      refuse(
          "conversations need a chat template, and the model has none.\nSet it to chatml, llama3 or the path of a "
          "Jinja file.");
    }
    adopt(std::move(own), choice);
  }
}

bool ChatTemplate::adopt_own_if_alike(const ChatForm& form, const ChatChoice& choice) {
  std::map<std::string, std::string> own = chat_templates_in(tokenizer_.config());
  if (!own.contains("default") || !is_token(tokenizer_, form.closing)) return false;
  const std::string turns = fmt::format("{0}user{1}{2}{3}{4}{0}assistant{1}", form.opening, form.after_role,
                                        trial_question, form.closing, form.separator);
  try {
    return adopt(std::move(own), choice).find(turns) != std::string::npos;
  } catch (const InputError&) {
    return false;  // a template that does not run is what these names are there to replace
  }
}

std::string ChatTemplate::adopt(std::map<std::string, std::string> sources, const ChatChoice& choice) {
  sources_ = std::move(sources);
  if (std::ranges::any_of(sources_, [](const auto& entry) { return entry.second.size() > longest_template; }))
    refuse("the chat template is longer than {}.", format_bytes(longest_template));
  const Json variables = special_token_variables(tokenizer_);
  jinja_ = std::make_unique<JinjaTemplate>(sources_, variables, choice.today);
  fingerprint_ = Hash()
                     .add(json_text(Json::array({sources_, variables, uses_today() ? choice.today : ""})))
                     .add(JinjaTemplate::script())
                     .digest();

  const Path note = choice.cache / (fingerprint_ + ".trial");
  Json trial = !choice.cache.empty() && exists(note) ? parse_own_json_or_null(read_file(note, INT32_MAX)) : Json();
  if (!trial.is_object()) {
    DataNotes unheard;
    const RenderedChat rendered = jinja_->render(
        {OrderedJson::array({turn_of("user", trial_question), turn_of("assistant", "Yes.")}), {false, true}}, false,
        unheard);
    trial = {{"text", rendered.text}, {"spans", rendered.spans}};
    if (!choice.cache.empty()) write_note(note, json_text(trial));
  }

  // The answer's last added token closes it. Marks may take in a line feed after that.
  end_token_.reset();
  WordCache cache;
  const LabelledIds row = encode({trial["text"], trial["spans"], true}, cache);
  for (auto label = row.labels.rbegin(); label != row.labels.rend() && !end_token_; ++label) {
    if (*label == no_target) continue;
    const bool is_blank = without_leading_space(tokenizer_.text_of(*label)).empty();
    if (*label == tokenizer_.end_token() || (tokenizer_.added(*label) != nullptr && !is_blank)) end_token_ = *label;
    if (!is_blank) break;
  }
  return trial["text"];
}

bool ChatTemplate::mentions(std::string_view name) const {
  return std::ranges::any_of(sources_, [&](const auto& entry) { return entry.second.find(name) != std::string::npos; });
}

LabelledIds ChatTemplate::encode(const RenderedChat& rendered, WordCache& cache) const {
  LabelledIds row;
  const std::vector<TokenBoundary> bounds = tokenizer_.encode_and_locate(rendered.text, rendered.spans, row.ids, cache);
  row.labels.assign(row.ids.size(), no_target);
  for (size_t span = 0; span + 1 < bounds.size(); span += 2) {
    if (rendered.spans[span] == rendered.spans[span + 1]) continue;
    // transformers' mask has every token that overlaps a mark. Without marks, an answer starts with the first token
    // that the model would not have been given as its prompt.
    const size_t first = rendered.marked ? bounds[span].before : bounds[span].unchanged;
    size_t end = bounds[span + 1].started;
    // Where nothing closes an answer, the marker of the next turn is what tells a model to stop.
    const bool has_marker_next = end < row.ids.size() && tokenizer_.added(row.ids[end]) != nullptr;
    if (!rendered.marked && !end_token_ && has_marker_next &&
        std::ranges::count(tokenizer_.start_tokens(), row.ids[end]) == 0)
      ++end;
    for (size_t token = first; token < end; ++token) row.labels[token] = row.ids[token];
  }
  return row;
}

LabelledIds ChatTemplate::encode(const Conversation& conversation, WordCache& cache, DataNotes& notes) const {
  if (!end_token_)
    notes.warn("the chat template closes no answer with a token of its own, so the model may not learn to stop.");
  return encode(jinja_->render(conversation, false, notes), cache);
}

Ids ChatTemplate::prompt(const std::string& message, const std::optional<std::string>& system, DataNotes* notes) const {
  DataNotes unheard;
  WordCache cache;
  OrderedJson messages = OrderedJson::array();
  if (system) messages.push_back(turn_of("system", *system));
  messages.push_back(turn_of("user", message));
  const Conversation conversation{messages, std::vector<bool>(messages.size())};
  return encode(jinja_->render(conversation, true, notes != nullptr ? *notes : unheard), cache).ids;
}

std::string todays_date() {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  std::array<char, 32> text{};
  std::strftime(text.data(), text.size(), "%d %b %Y", ::localtime_r(&now, &local));
  return text.data();
}

}  // namespace shardwise
