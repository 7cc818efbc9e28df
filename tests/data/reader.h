// Opens small files with a tiny tokenizer and the plain ChatML template, and shows what became of them.
#pragma once

#include <fmt/ranges.h>

#include "data/files/token_file.h"
#include "data/open.h"
#include "data/reading.h"
#include "support/catch.h"
#include "support/folders.h"

namespace shardwise {

struct Reader {
  std::unique_ptr<Dataset> open(const Path& name, const std::string& content) {
    return open_dataset({scratch.write(name, content)}, options);
  }
  // Each sample's text, with brackets around each run of targets.
  std::string shown(const Path& name, const std::string& content) {
    std::string text;
    for (const auto& [ids, targets] : all_of(*open(name, content))) {
      text += (text.empty() ? "" : " / ") + tokenizer.decode({ids.data(), 1});
      for (size_t at = 0; at < targets.size(); ++at) {
        if (targets[at] >= 0 && (at == 0 || targets[at - 1] < 0)) text += '[';
        if (targets[at] >= 0 || at + 1 < ids.size())
          text += tokenizer.decode({targets[at] < 0 ? &ids[at + 1] : &targets[at], 1});
        if (targets[at] >= 0 && (at + 1 == targets.size() || targets[at + 1] < 0)) text += ']';
      }
    }
    return text;
  }
  Ids stream(const Path& name, const std::string& content) {
    const TokenFile file(scratch.write(name, content), options);
    Ids ids(file.count());
    file.read(0, ids);
    return ids;
  }
  std::string refusal(const Path& name, const std::string& content) {
    return refusal_of([&] { open(name, content); });
  }

  // In place of the plain template.
  void use_template(const std::string& source) {
    chat.emplace(tokenizer, ChatChoice{scratch.write("own.jinja", source), "3 May 2020"});
  }
  std::string warnings() const { return fmt::format("{}", fmt::join(notes.warnings, "\n")); }

  Scratch scratch;
  Tokenizer tokenizer = Tokenizer::open(fixtures() / "text/qwen", std::nullopt);
  std::optional<ChatTemplate> chat;  // made when it is first needed, since that starts Python
  DataNotes notes;
  int passes = 0;  // over a file, to tokenise it
  DataOptions options{
      .vocabulary = 500,
      .sequence_length = 200,
      .tokenizer = [this]() -> const Tokenizer& { return tokenizer; },
      .chat = [this]() -> const ChatTemplate& { return chat ? *chat : chat.emplace(tokenizer, ChatChoice{"chatml"}); },
      .cache = scratch / "the cache",
      .threads = 3,
      .on_progress = [this](const Path&, int64_t, int64_t) { ++passes; },
      .notes = &notes};
};

}  // namespace shardwise
