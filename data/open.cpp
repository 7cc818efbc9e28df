#include "data/open.h"

#include <glob.h>

#include <algorithm>

#include "data/answer_set.h"
#include "data/files/cache.h"
#include "data/files/tokenize.h"
#include "data/row_set.h"
#include "data/token_stream.h"
#include "runtime/error.h"

namespace shardwise {
namespace {

std::vector<Path> matches_of(const std::string& pattern) {
  glob_t found{};
  // NOLINTNEXTLINE(concurrency-mt-unsafe): unsafe only beside a change of locale or environment
  const int status = ::glob(pattern.c_str(), GLOB_NOSORT, nullptr, &found);
  std::vector<Path> paths;
  if (status == 0) paths.assign(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  ::globfree(&found);
  std::ranges::sort(paths);
  return paths;
}

}  // namespace

std::vector<Path> find_files(const std::vector<std::string>& entries) {
  std::vector<Path> files;
  for (const std::string& entry : entries) {
    std::error_code ignored;
    if (is_directory(Path(entry), ignored)) {
      refuse("{} is a folder. Name its files with a glob, such as {}.", entry, (Path(entry) / "*.txt").string());
    }
    std::vector<Path> found = exists(Path(entry), ignored) ? std::vector<Path>{entry} : matches_of(entry);
    if (found.empty() && exists(Path(entry + ".idx"), ignored)) found = {entry + ".idx"};
    if (found.empty()) refuse("no file matches {}.", entry);
    for (Path path : found) {
      if (path.extension() == ".idx" && std::ranges::binary_search(found, path.replace_extension(".bin"))) continue;
      files.push_back(path);
    }
  }
  return files;
}

bool holds_rows(const Path& path, const DataOptions& options) {
  if (options.format == RowFormat::answer) return true;
  if (!is_json(path) || !exists(path)) return is_json(path) && options.format != RowFormat::text;
  TextFiles own;
  TextFiles& texts = options.texts != nullptr ? *options.texts : own;
  return first_format(texts.peek(path, options.cache), path, options) != RowFormat::text;
}

std::unique_ptr<Dataset> open_dataset(const std::vector<Path>& files, const DataOptions& options) {
  if (const auto other = std::ranges::find_if_not(files, is_json);
      other != files.end() && options.format == RowFormat::answer) {
    refuse(
        "{}: is no .jsonl or .json file, but this model reads rows of input_ids, token_type_ids, start_positions and "
        "end_positions.",
        other->string());
  }
  DataOptions complete = options;
  TextFiles texts;
  if (complete.texts == nullptr) complete.texts = &texts;
  const Tokenizer bytes(options.end_token);
  if (!complete.tokenizer) complete.tokenizer = [&]() -> const Tokenizer& { return bytes; };
  if (complete.cache.empty() &&
      std::ranges::any_of(files, [](const Path& path) { return lowercase_extension(path) != ".bin"; })) {
    complete.cache = default_cache();
  }
  // A JSON file without a row is of either kind.
  std::vector<Path> used = files;
  std::erase_if(used, [&](const Path& path) {
    return is_json(path) && exists(path) && !Records(complete.texts->peek(path, complete.cache), path.string()).next();
  });
  if (used.empty()) refuse("{}: has no rows.", files.at(0).string());
  if (complete.format == RowFormat::answer) return std::make_unique<AnswerSet>(used, complete);
  const bool rows = holds_rows(used.front(), complete);
  const auto other = std::ranges::find_if(used, [&](const Path& path) { return holds_rows(path, complete) != rows; });
  if (other != used.end()) {
    refuse(
        "{} and {} cannot be one set: one has rows that are samples of their own, and the other a stream of tokens or "
        "text.",
        used.front().string(), other->string());
  }
  if (rows) return std::make_unique<RowSet>(used, complete);
  return std::make_unique<TokenStream>(used, complete);
}

}  // namespace shardwise
