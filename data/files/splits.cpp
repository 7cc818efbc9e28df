#include "data/files/splits.h"

#include <fnmatch.h>

#include <algorithm>
#include <charconv>
#include <map>
#include <set>

#include "data/files/byte_stream.h"
#include "data/files/table.h"
#include "data/files/tokenize.h"
#include "runtime/error.h"
#include "runtime/io/text.h"
#include "runtime/io/yaml.h"

namespace shardwise {
namespace {

using FileNames = std::vector<std::string>;
using FilesBySplit = std::map<std::string, FileNames>;

bool is_data_file(const std::string& file) {
  static const std::set<std::string> others{"config.json", "dataset_dict.json", "dataset_info.json",
                                            "dataset_infos.json", "state.json"};
  return is_named_as_records(file) && ("/" + file).find("/.") == std::string::npos &&
         !others.contains(Path(file).filename());
}

// ** also stands for no folder at all.
bool matches_card_pattern(std::string pattern, const std::string& file) {
  if (pattern.starts_with("./")) pattern.erase(0, 2);
  const size_t stars = pattern.find("**");
  if (::fnmatch(pattern.c_str(), file.c_str(), stars == std::string::npos ? FNM_PATHNAME : 0) == 0) return true;
  if (stars == std::string::npos || pattern.compare(stars, 3, "**/") != 0) return false;
  return ::fnmatch(pattern.erase(stars, 3).c_str(), file.c_str(), 0) == 0;
}

// For data/train-00001-of-00004.parquet, that is data/train and 4. The count is 0 for any other name.
std::pair<std::string, size_t> shard_series(const std::string& file) {
  const size_t of = file.rfind("-of-");
  const size_t number =
      of == std::string::npos || of == 0 ? std::string::npos : file.find_last_not_of("0123456789", of - 1);
  size_t count = 0;
  if (number != std::string::npos && of - number == 6 && file[number] == '-')
    std::from_chars(&file[of + 4], file.data() + file.size(), count);
  return {file.substr(0, number), count};
}

// Empty if no word of the text names a split.
std::string split_in_words(std::string text) {
  static const std::map<std::string, std::string> splits{
      {"train", "train"},      {"training", "train"}, {"validation", "validation"},
      {"valid", "validation"}, {"dev", "validation"}, {"val", "validation"},
      {"test", "test"},        {"testing", "test"},   {"eval", "test"},
      {"evaluation", "test"}};
  text = lowercase(text);
  for (size_t start = 0; start < text.size();) {
    const size_t end = std::min(text.size(), text.find_first_of("-._ /0123456789", start));
    if (const auto found = splits.find(text.substr(start, end - start)); found != splits.end()) return found->second;
    start = end + 1;
  }
  return "";
}

FilesBySplit splits_by_names(const FileNames& files) {
  FilesBySplit by_shard;
  FilesBySplit by_folder;
  FilesBySplit by_name;
  for (const std::string& file : files) {
    if (const auto [series, count] = shard_series(file); count > 0 && Path(file).parent_path() == "data")
      by_shard[Path(series).filename()].push_back(file);
    by_folder[split_in_words(Path(file).parent_path())].push_back(file);
    by_name[split_in_words(Path(file).filename())].push_back(file);
  }
  for (FilesBySplit* splits : {&by_shard, &by_folder, &by_name}) {
    splits->erase("");
    if (!splits->empty()) return *splits;
  }
  return {{"train", files}};
}

Json configs_in_card(const std::string& name, const std::string& card) {
  const size_t end = card.starts_with("---") ? card.find("\n---") : std::string::npos;
  if (end == std::string::npos) return Json::array();
  const Json header = parse_yaml(card.substr(0, end), name + "/README.md").values;
  const Json configs = header.is_object() ? header.value("configs", Json()) : Json();
  return configs.is_array() &&
                 std::all_of(configs.begin(), configs.end(), [](const Json& one) { return one.is_object(); })
             ? configs
             : Json::array();
}

// A name may look like a number.
std::string text_in_card(const Json& value) { return value.is_string() ? value.get<std::string>() : json_text(value); }

Json choose_config(const std::string& name, const Json& configs, const std::string& wanted) {
  std::vector<std::string> names;
  for (const Json& config : configs) {
    const std::string& own = names.emplace_back(text_in_card(config.value("config_name", Json("default"))));
    if (wanted.empty() ? configs.size() == 1 || config.value("default", Json()) == true : own == wanted) return config;
  }
  const auto usual = std::ranges::find(names, "default");
  if (wanted.empty() && usual != names.end()) return configs[usual - names.begin()];
  if (configs.empty() && (wanted.empty() || wanted == "default")) return Json::object();
  if (configs.empty()) return {{"data_dir", wanted}};
  refuse("{} has {}. Set dataset_config, or the entry's config, to {}.", name,
         wanted.empty() ? "several configs" : "no config " + shown(wanted), listed(names));
}

FilesBySplit splits_of_config(const Json& config, FileNames files) {
  const std::string folder = config.contains("data_dir") ? (Path(text_in_card(config["data_dir"])) / "").string() : "";
  std::erase_if(files, [&](const std::string& file) { return !is_data_file(file) || !file.starts_with(folder); });
  if (!config.contains("data_files")) return splits_by_names(files);
  FilesBySplit splits;
  for (const Json& entry :
       config["data_files"].is_array() ? config["data_files"] : Json::array({config["data_files"]})) {
    FileNames& found = splits[entry.is_object() ? text_in_card(entry.value("split", Json("train"))) : "train"];
    for (const Json& pattern : entry.is_object() ? entry.value("path", Json()) : entry) {
      std::ranges::copy_if(files, std::back_inserter(found), [&](const std::string& file) {
        return matches_card_pattern(folder + text_in_card(pattern), file);
      });
    }
  }
  return splits;
}

void check_whole_and_alike(const std::string& name, const FileNames& files) {
  std::map<std::pair<std::string, size_t>, size_t> shards;
  for (const std::string& file : files) {
    ++shards[shard_series(file)];
    if (content_extension(file) == content_extension(files.front())) continue;
    refuse("{} has both {} and {}, which may be the same rows twice. Name the files with a glob.", name, files.front(),
           file);
  }
  for (const auto& [series, found] : shards) {
    if (found >= series.second) continue;
    refuse("{} has only {} of the {} files of {}. Download the rest, or name these with a glob.", name, found,
           series.second, series.first);
  }
}

}  // namespace

bool is_named_as_records(const std::string& file) { return has_json_extension(file) || table_kind(file); }

std::string choose_split(const std::string& name, const std::vector<std::string>& present, const SplitChoice& choice) {
  std::vector<std::string> fitting;
  std::ranges::copy_if(present, std::back_inserter(fitting),
                       [&](const std::string& split) { return std::ranges::count(choice.splits, split) > 0; });
  if (fitting.size() == 1) return fitting.front();
  refuse(
      "{} has the split{} {}, and {}. Choose with dataset_train_split or dataset_test_split, or with the entry's "
      "split.",
      name, present.size() > 1 ? "s" : "", listed(present, "and"),
      choice.splits.size() == 1 ? "not " + shown(choice.splits.front()) : "it is not clear which is meant");
}

std::vector<std::string> files_of_split(const std::string& name, const std::vector<std::string>& files,
                                        const std::string& card, const SplitChoice& choice) {
  const FilesBySplit splits = splits_of_config(choose_config(name, configs_in_card(name, card), choice.config), files);
  std::vector<std::string> present;
  for (const auto& [split, members] : splits) {
    if (!members.empty()) present.push_back(split);
  }
  if (present.empty())
    refuse("{} has no Parquet, Arrow, JSON or CSV files{}.", name,
           choice.config.empty() ? "" : " for the config " + shown(choice.config));
  const FileNames& members = splits.at(choose_split(name, present, choice));
  const std::set<std::string> sorted(members.begin(), members.end());
  FileNames chosen(sorted.begin(), sorted.end());
  check_whole_and_alike(name, chosen);
  return chosen;
}

}  // namespace shardwise
