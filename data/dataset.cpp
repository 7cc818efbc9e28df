#include "data/dataset.h"

#include <glob.h>

#include <algorithm>

#include "data/json_rows.h"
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
    const std::vector<Path> found = exists(Path(entry), ignored) ? std::vector<Path>{entry} : matches_of(entry);
    if (found.empty()) refuse("no file matches {}.", entry);
    files.insert(files.end(), found.begin(), found.end());
  }
  return files;
}

bool holds_rows(const Path& path) {
  const std::string extension = lowercase_extension(path);
  return extension == ".jsonl" || extension == ".ndjson" || extension == ".json";
}

std::unique_ptr<Dataset> open_dataset(const std::vector<Path>& files, const DataOptions& options) {
  const bool rows = holds_rows(files.at(0));
  const auto other = std::ranges::find(files, !rows, holds_rows);
  if (other != files.end()) {
    refuse(
        "{} and {} cannot be one set: JSON Lines rows are samples of their own, while tokens and text form a stream.",
        files.front().string(), other->string());
  }
  if (rows) return std::make_unique<JsonRows>(files, options);
  return std::make_unique<TokenStream>(files, options);
}

}  // namespace shardwise
