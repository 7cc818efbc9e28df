// `shardwise tokenize`: writes text as an llm.c shard of token ids.
#include "data/files/token_file.h"
#include "data/open.h"
#include "launch/commands/commands.h"
#include "launch/output/progress.h"
#include "models/hf/folder.h"
#include "models/hf/hub.h"
#include "runtime/error.h"
#include "runtime/io/text.h"

namespace shardwise {

void tokenize_command(const Request& request, int cores, Console& console) {
  const std::string& name = request.tokenize.tokenizer;
  std::optional<Path> folder;
  if (name != "bytes") folder = require_model_folder("--tokenizer", name, /*with_weights=*/false);
  const Ids ends = folder ? end_tokens_in(*folder / "config.json") : Ids{};
  const Tokenizer tokenizer =
      folder ? Tokenizer::open(*folder, ends.empty() ? std::nullopt : std::optional(ends.front())) : Tokenizer(256);
  if (!tokenizer.end_token()) console.warning("the tokenizer names no end token, so nothing separates the documents.");
  const Path output = request.output;
  check_output_file("--output", output);

  Progress progress(console);
  const DataOptions options{
      .tokenizer = [&]() -> const Tokenizer& { return tokenizer; },
      .chat = []() -> const ChatTemplate& {
        refuse("a shard holds a stream of text, not conversations. Train on their file as it is.");
      },
      .cache = absolute(output).parent_path(),
      .threads = cores,
      .on_progress = std::bind_front(&Progress::tokenizing, &progress)};
  const int64_t count = write_shard(output, find_files(request.tokenize.inputs), options);
  progress.finish();
  console.line(fmt::format("Wrote {} to {}.", counted(count, "token"), request.output));
}

}  // namespace shardwise
