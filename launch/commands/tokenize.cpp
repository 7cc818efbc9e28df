// `shardwise tokenize`: writes text as an llm.c shard of token ids, or rows as JSON Lines of ids and labels.
#include "data/files/tokenize.h"
#include "data/files/glob.h"
#include "data/files/write.h"
#include "launch/commands/commands.h"
#include "launch/output/progress.h"
#include "launch/spec/report.h"
#include "models/hf/hub.h"
#include "models/hf/text_files.h"
#include "runtime/error.h"
#include "runtime/io/text.h"

namespace shardwise {

void tokenize_command(const TokenizeOptions& request, int cores, Console& console) {
  std::optional<Path> folder;
  if (request.tokenizer != "bytes") folder = require_model_folder("--tokenizer", request.tokenizer, Needs::tokenizer);
  const Ids ends = folder ? end_tokens_in(*folder / "config.json") : Ids{};
  const Tokenizer tokenizer =
      folder ? Tokenizer::open(*folder, ends.empty() ? std::nullopt : std::optional(ends.front())) : Tokenizer(256);
  if (!tokenizer.end_token()) console.warning("the tokenizer names no end token, so nothing separates the documents.");
  const Path output = request.output;
  check_output_file("--output", output);
  if (content_extension(output) != lowercase_extension(output))
    refuse("--output {}: shardwise writes no compressed file.", output.string());

  std::optional<ChatTemplate> chat;
  const auto load_chat = [&]() -> const ChatTemplate& {
    try {
      return chat ? *chat : chat.emplace(tokenizer, ChatChoice{.name = request.chat_template, .today = todays_date()});
    } catch (const InputError& error) {
      refuse("--chat-template is {}, but {}", request.chat_template.empty() ? "not set" : request.chat_template,
             error.what());
    }
  };
  Progress progress(console);
  DataNotes notes;
  const DataOptions options{.vocabulary = INT32_MAX,
                            .format = row_format_named(request.format),
                            .rules = {.passed_over = request.ignore_fields, .roles = request.roles},
                            .tokenizer = [&]() -> const Tokenizer& { return tokenizer; },
                            .chat = load_chat,
                            .cache = absolute(output).parent_path(),
                            .threads = cores,
                            .on_progress = std::bind_front(&Progress::tokenizing, &progress),
                            .notes = &notes,
                            .columns = request.columns,
                            .keeps_notes = false,
                            .is_plain_text = request.format == plain_text_name};
  const std::vector<Path> inputs = find_files(request.inputs);
  const std::string written = has_json_extension(output) ? counted(write_id_rows(output, inputs, options), "row")
                                                         : counted(write_shard(output, inputs, options), "token");
  progress.finish();
  if (!notes.ignored_fields.empty()) console.line(fmt::format("Ignored {}.", describe_ignored_fields(notes)));
  if (chat && !chat->end_token()) console.warning("the chat template closes no answer with a token of its own.");
  console.line(fmt::format("Wrote {} to {}.", written, output.string()));
}

}  // namespace shardwise
