// The built-in chat templates, chatml and llama3.
#pragma once

#include <optional>
#include <string>
#include <string_view>

#include "data/tokenizer/tokenizer.h"

namespace shardwise {

// A widespread way to write a turn: opening + role + after_role + content + closing + separator.
struct ChatForm {
  // Null for any other name.
  static const ChatForm* named(std::string_view name);

  bool has_closing_in(const Tokenizer& tokenizer) const;
  // A user's turn with this text, and the header of the answer.
  std::string question(std::string_view text) const;
  // The Jinja source. Without a token for the closing, the end-of-text token takes its place, so that an answer can
  // stop.
  std::string source(const Tokenizer& tokenizer, bool with_generation_marks = false) const;
  // Wraps a model's own template that writes no tool calls, so that conversations with tools go through source()
  // instead.
  std::string with_tools_added(std::string own, const Tokenizer& tokenizer) const;

  std::string_view name;
  std::string_view opening;
  std::string_view after_role;
  std::string_view closing;
  std::string_view separator;
  std::string_view body;  // of the source, with placeholders
};

// The text of the tokens with which the tokenizer starts a sequence.
std::string start_text(const Tokenizer& tokenizer);

}  // namespace shardwise
