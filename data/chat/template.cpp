#include "data/chat/template.h"

#include <unistd.h>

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

namespace {

constexpr size_t longest_template = 1 << 20;
constexpr const char* trial_question = "Ready?";

// TRL takes such a tokenizer's added tokens along. Here they must be asked for, since they change the model.
std::map<std::string, std::string> templates_of_folder(const Path& folder, const Tokenizer& tokenizer) {
  const Tokenizer other = Tokenizer::open(folder, std::nullopt);
  std::map<std::string, std::string> sources = chat_templates_in(other.config());
  if (!sources.contains("default")) refuse("that folder's tokenizer has no chat template.");
  std::vector<std::string> missing;
  for (int32_t id = 0; id < other.size(); ++id) {
    const AddedToken* token = other.added(id);
    if (token != nullptr && tokenizer.added(token->text) == nullptr && token->text.size() > 2 &&
        !without_leading_space(token->text).empty() && sources["default"].find(token->text) != std::string::npos)
      missing.push_back(token->text);
  }
  if (!missing.empty())
    refuse("its template writes tokens that this run's tokenizer lacks.\nSet data.add_special_tokens to {}.",
           json_text(missing));
  return sources;
}

// What transformers hands to every template.
Json special_token_variables(const Tokenizer& tokenizer) {
  Json variables = special_tokens_in(tokenizer.config());
  if (const std::optional<int32_t> end = tokenizer.end_token()) variables.emplace("eos_token", tokenizer.text_of(*end));
  if (!tokenizer.start_tokens().empty()) variables.emplace("bos_token", start_text(tokenizer));
  return variables;
}

// Its text is a list of parts, which every template gets in the form that it takes.
OrderedJson turn_of(const char* role, const std::string& text) {
  return {{"role", role}, {"content", OrderedJson::array({{{"type", "text"}, {"text", text}}})}};
}

}  // namespace

ChatTemplate::ChatTemplate(const Tokenizer& tokenizer, const ChatChoice& choice)
    : tokenizer_(tokenizer.with_end_token_added()) {
  std::error_code ignored;
  if (const ChatForm* form = ChatForm::named(choice.name)) {
    if (!choice.earlier_source.empty() || !adopt_own_if_alike(*form, choice))
      adopt({{"default", choice.earlier_source.empty() ? form->source(tokenizer_) : choice.earlier_source}}, choice);
  } else if (is_regular_file(Path(choice.name), ignored)) {
    adopt({{"default", read_text(choice.name)}}, choice);
  } else if (is_directory(Path(choice.name), ignored)) {
    adopt(templates_of_folder(choice.name, tokenizer_), choice);
  } else if (choice.name.find("{{") != std::string::npos || choice.name.find("{%") != std::string::npos) {
    adopt({{"default", choice.name}}, choice);
  } else if (!choice.name.empty()) {
    refuse("it must be chatml, llama3, a Jinja template, its file or a tokenizer's folder, and there is no such file.");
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
  if (!own.contains("default") || !form.has_closing_in(tokenizer_)) return false;
  if (!own.contains("tool_use") && own["default"].find("tool_calls") == std::string::npos)
    own["default"] = form.with_tools_added(own["default"], tokenizer_);
  try {
    return adopt(std::move(own), choice).find(form.question(trial_question)) != std::string::npos;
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
  Json trial = !choice.cache.empty() && ::access(note.c_str(), R_OK) == 0
                   ? parse_own_json_or_null(read_file(note, INT32_MAX))
                   : Json();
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
  return encode(jinja_->render(conversation, false, notes), cache);
}

Ids ChatTemplate::prompt(const std::string& message, const std::optional<std::string>& system) const {
  DataNotes unheard;
  WordCache cache;
  OrderedJson messages = OrderedJson::array();
  if (system) messages.push_back(turn_of("system", *system));
  messages.push_back(turn_of("user", message));
  const Conversation conversation{messages, std::vector<bool>(messages.size())};
  return prompt(conversation, cache, unheard);
}

Ids ChatTemplate::prompt(const Conversation& conversation, WordCache& cache, DataNotes& notes) const {
  return encode(jinja_->render(conversation, true, notes), cache).ids;
}

std::string todays_date() {
  const std::time_t now = std::time(nullptr);
  std::tm local{};
  std::array<char, 32> text{};
  std::strftime(text.data(), text.size(), "%d %b %Y", ::localtime_r(&now, &local));
  return text.data();
}

}  // namespace shardwise
