#include "data/open.h"

#include <algorithm>

#include "data/answer_set.h"
#include "data/files/cache_folder.h"
#include "data/files/tokenize.h"
#include "data/row_set.h"
#include "data/scored_set.h"
#include "data/token_stream.h"
#include "runtime/error.h"

namespace shardwise {

bool holds_rows(const Path& path, const DataOptions& options) {
  if (options.format == RowFormat::answer || options.task != RowTask::tokens) return true;
  if (!holds_records(path, options)) return false;
  if (!options.rules.joins_text) return true;
  return (options.format || !exists(path) ? options.format : first_format(path, options)) != RowFormat::text;
}

std::unique_ptr<Dataset> open_dataset(const std::vector<Path>& files, const DataOptions& options) {
  const auto plain = std::ranges::find_if_not(files, [&](const Path& path) { return holds_records(path, options); });
  if (plain != files.end() && options.format == RowFormat::answer) {
    refuse(
        "{}: is no file of rows, but this model reads rows of input_ids, token_type_ids, start_positions and "
        "end_positions.",
        plain->string());
  }
  if (plain != files.end() && options.task != RowTask::tokens)
    refuse("{}: is no file of rows, which this task needs. Plain text and token files are for the task causal_lm.",
           plain->string());
  DataOptions complete = options;
  const Tokenizer bytes(options.end_token);
  if (!complete.tokenizer) complete.tokenizer = [&]() -> const Tokenizer& { return bytes; };
  if (complete.cache.empty() &&
      std::ranges::any_of(files, [](const Path& path) { return lowercase_extension(path) != ".bin"; })) {
    complete.cache = default_cache();
  }
  // A file without a row is of either kind.
  std::vector<Path> used = files;
  std::erase_if(used, [&](const Path& path) {
    return holds_records(path, complete) && exists(path) && !first_format(path, complete);
  });
  if (used.empty()) refuse("{}: has no rows.", files.at(0).string());
  if (complete.format == RowFormat::answer) return std::make_unique<AnswerSet>(used, complete);
  if (complete.task != RowTask::tokens) return std::make_unique<ScoredSet>(used, complete);
  const bool rows = holds_rows(used.front(), complete);
  const auto other = std::ranges::find_if(used, [&](const Path& path) { return holds_rows(path, complete) != rows; });
  if (other != used.end()) {
    refuse(
        "{} and {} cannot be one set: one has rows that are samples of their own, and the other a stream of tokens or "
        "text. To mix them, give each a weight, as in {{\"path\": \"a.txt\", \"weight\": 1}}.",
        used.front().string(), other->string());
  }
  if (rows) return std::make_unique<RowSet>(used, complete);
  return std::make_unique<TokenStream>(used, complete);
}

}  // namespace shardwise
