// Conversations as ids and labels: the ids of transformers' apply_chat_template, with the assistant's turns as targets.
#pragma once

#include <map>
#include <memory>
#include <optional>
#include <string>

#include "data/chat/forms.h"
#include "data/chat/jinja.h"

namespace shardwise {

// Labels are not shifted: a target's own id, or no_target.
struct LabelledIds {
  Ids ids{};
  Ids labels{};
};

struct ChatChoice {
  // As data.chat_template: empty for the tokenizer's own template, "chatml", "llama3", a template's source, its file,
  // or the folder of a tokenizer.
  std::string name{};
  std::string today{};  // for a template that states the date, as "26 Jul 2024"
  // Optional. What a trial conversation shows is kept there, so that a run whose data is cached needs no Python.
  Path cache{};
  std::string earlier_source{};  // what "chatml" or "llama3" gave in the run that this one resumes
};

class ChatTemplate {
 public:
  // "chatml" and "llama3" give the tokenizer's own template if that writes turns in this form, and otherwise a built-in
  // one that does. Either way they write tools and calls. Throws InputError in words that follow "data.chat_template is
  // ..., but ".
  ChatTemplate(const Tokenizer& tokenizer, const ChatChoice& choice);

  // Throws InputError in words that follow "FILE: line N: ".
  LabelledIds encode(const Conversation& conversation, WordCache& cache, DataNotes& notes) const;
  // The ids of a user's message, after any system prompt, followed by the start of the assistant's answer.
  Ids prompt(const std::string& message, const std::optional<std::string>& system = {}) const;
  // The ids of a conversation, followed by the start of the assistant's answer.
  Ids prompt(const Conversation& conversation, WordCache& cache, DataNotes& notes) const;
  // Ends the child processes, until the next conversation needs them.
  void rest() const { jinja_->rest(); }

  bool uses_today() const { return mentions("strftime_now"); }
  bool uses_end_token() const { return mentions("eos_token"); }
  // The token with which the template closes an answer, if it does.
  std::optional<int32_t> end_token() const { return end_token_; }
  // By name, as chat_templates_in() returns them.
  const std::map<std::string, std::string>& sources() const { return sources_; }
  const std::string& fingerprint() const { return fingerprint_; }

 private:
  bool mentions(std::string_view name) const;
  // Adopts a template, and returns the text that it makes of a question and its answer.
  std::string adopt(std::map<std::string, std::string> sources, const ChatChoice& choice);
  bool adopt_own_if_alike(const ChatForm& form, const ChatChoice& choice);
  LabelledIds encode(const RenderedChat& rendered, WordCache& cache) const;

  Tokenizer tokenizer_;
  std::map<std::string, std::string> sources_;
  std::unique_ptr<JinjaTemplate> jinja_;
  std::optional<int32_t> end_token_;
  std::string fingerprint_;
};

// As "26 Jul 2024".
std::string todays_date();

}  // namespace shardwise
