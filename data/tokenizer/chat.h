// Conversations as ids, through the ChatML or the Llama 3 template. No Jinja is run: a model's own template is read
// for the few ways in which those two vary.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "data/tokenizer/tokenizer.h"

namespace shardwise {

struct Message {
  std::string role{};  // system, user or assistant
  std::string content{};
  bool is_target = false;
  std::optional<std::string> reasoning{};
};

// Labels are not shifted: a target's own id, or no_target.
struct LabelledIds {
  Ids ids{};
  Ids labels{};
};

class ChatTemplate {
 public:
  // The tokenizer's own template if that is of the `wanted` kind ("chatml", "llama3", or "" for either), else the
  // plain one of that kind. Throws InputError, in words that follow "..., but ", if there is neither.
  // `today` serves a template that states the date.
  ChatTemplate(const Tokenizer& tokenizer, const std::string& wanted, const std::string& today);

  LabelledIds encode(std::vector<Message> messages, PieceCache& cache) const;
  // The conversation, followed by the start of the assistant's answer.
  Ids prompt(std::vector<Message> messages) const;

  std::string name() const { return llama3_ ? "llama3" : "chatml"; }
  bool uses_today() const { return uses_today_; }
  int32_t end_token() const { return end_token_; }
  // Jinja that makes the same text.
  const std::string& source() const { return source_; }
  std::string fingerprint() const;

 private:
  void read_variations(const std::string& today);
  void write_source();
  std::string header(const std::string& role) const;
  void prepare(std::vector<Message>& messages) const;
  void add_turn(LabelledIds& all, const Message& message, PieceCache& cache) const;

  const Tokenizer& tokenizer_;
  bool llama3_ = false;
  bool uses_today_ = false;
  std::string source_;
  std::string start_;
  int32_t end_token_ = 0;
  bool trims_ = false;
  bool thinks_ = false;  // as Qwen3
  std::optional<std::string> default_system_;
  std::string system_preamble_;  // as Llama 3.1
};

// As "26 Jul 2024".
std::string todays_date();

}  // namespace shardwise
