#include "data/files/glob.h"

#include <glob.h>

#include <algorithm>
#include <set>

#include "runtime/error.h"
#include "runtime/io/json.h"
#include "runtime/io/text.h"

namespace shardwise {
namespace {

std::vector<Path> flat_matches(const std::string& pattern) {
  glob_t found{};
  // NOLINTNEXTLINE(concurrency-mt-unsafe): unsafe only beside a change of locale or environment
  const int status = ::glob(pattern.c_str(), 0, nullptr, &found);
  std::vector<Path> paths;
  if (status == 0) paths.assign(found.gl_pathv, found.gl_pathv + found.gl_pathc);
  ::globfree(&found);
  return paths;
}

// A pattern that matches just this path.
std::string escaped(const Path& path) {
  std::string pattern;
  for (const char letter : path.string())
    pattern += std::string_view("*?[\\").find(letter) == std::string_view::npos ? std::string{letter}
                                                                                : std::string{'\\', letter};
  return pattern;
}

// As in a shell, ** passes hidden folders by. It follows links, but enters no folder twice.
// NOLINTNEXTLINE(misc-no-recursion): once for each ** in the pattern
std::vector<Path> matches_of(const std::string& pattern) {
  const size_t stars = ("/" + pattern).find("/**");
  if (stars == std::string::npos) return flat_matches(pattern);
  // "**.txt" is "**/*.txt", and a final "**" is "**/*".
  const std::string rest =
      pattern.compare(stars, 3, "**/") == 0 ? pattern.substr(stars + 3) : pattern.substr(stars + 1);
  std::vector<Path> folders = stars == 0 ? std::vector<Path>{""} : flat_matches(pattern.substr(0, stars));
  std::set<Path> entered;
  std::vector<Path> files;
  for (size_t next = 0; next < folders.size(); ++next) {
    if (!entered.insert(canonical(folders[next] / ".")).second) continue;
    const std::string folder = escaped(folders[next]);
    std::ranges::copy_if(matches_of(folder + rest), std::back_inserter(files),
                         [](const Path& path) { return !is_directory(path); });
    std::ranges::copy(flat_matches(folder + "*/"), std::back_inserter(folders));
  }
  return files;
}

Path saved_split(const Path& folder, const SplitChoice& choice) {
  if (!exists(folder / "dataset_dict.json")) return folder;
  std::vector<std::string> present;
  for (const Json& split : read_json_object(folder / "dataset_dict.json").value("splits", Json())) {
    if (split.is_string()) present.push_back(split);
  }
  return folder / choose_split(folder.string(), present, choice);
}

// In the order of state.json. The folder may also hold files that map() has cached.
std::vector<Path> saved_files(const Path& folder) {
  std::vector<Path> files;
  for (const Json& entry : read_json_object(folder / "state.json").value("_data_files", Json())) {
    if (!entry.contains("filename") || !entry["filename"].is_string()) continue;
    files.push_back(folder / entry["filename"].get<std::string>());
    if (!exists(files.back())) refuse("{} is missing, which its state.json lists.", files.back().string());
  }
  if (files.empty()) refuse("{} lists no files of data.", (folder / "state.json").string());
  return files;
}

std::vector<Path> files_in_folder(const Path& folder, const SplitChoice& choice) {
  if (const Path saved = saved_split(folder, choice); exists(saved / "state.json")) return saved_files(saved);
  std::vector<std::string> names;
  for (const Path& file : matches_of(escaped(folder / "") + "**")) names.push_back(file.lexically_relative(folder));
  if (std::ranges::none_of(names, is_named_as_records))
    refuse("{} is a folder. Name its files with a glob, such as {}.", folder.string(), (folder / "*.txt").string());
  const std::string card = exists(folder / "README.md") ? read_text(folder / "README.md") : "";
  std::vector<Path> files;
  for (const std::string& name : files_of_split(folder.string(), names, card, choice)) files.push_back(folder / name);
  return files;
}

}  // namespace

std::vector<Path> find_files(const std::vector<std::string>& entries, const SplitChoice& choice) {
  std::vector<Path> files;
  for (const std::string& entry : entries) {
    std::error_code ignored;
    if (is_directory(Path(entry), ignored)) {
      std::ranges::copy(files_in_folder(entry, choice), std::back_inserter(files));
      continue;
    }
    std::vector<Path> found = exists(Path(entry), ignored) ? std::vector<Path>{entry} : matches_of(entry);
    std::ranges::sort(found);
    found.erase(std::ranges::unique(found).begin(), found.end());
    if (found.empty() && exists(Path(entry + ".idx"), ignored)) found = {entry + ".idx"};
    if (found.empty()) refuse("no file matches {}.", entry);
    for (Path path : found) {
      if (path.extension() == ".idx" && std::ranges::binary_search(found, path.replace_extension(".bin"))) continue;
      files.push_back(path);
    }
  }
  return files;
}

}  // namespace shardwise
