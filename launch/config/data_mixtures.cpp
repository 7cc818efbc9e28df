#include "launch/config/data_mixtures.h"

#include <array>

#include "runtime/error.h"
#include "runtime/io/text.h"

namespace shardwise {
namespace {

class MixtureReader {
 public:
  explicit MixtureReader(const Source& source) : source_(source), config_(source.values) {}

  Json run() {
    if (const Json sets = take("datasets"); !sets.is_null() && sets != Json::array()) read_trl(sets);
    if (const Json mixture = take("dataset_mixture"); !mixture.is_null()) read_mixture(mixture);
    if (const Json mixer = take("dataset_mixer"); !mixer.is_null()) read_mixer(mixer);
    for (const char* key : {"dataset_splits", "dataset_configs"}) {
      if (!take(key).is_null())
        fail(
            "needs dataset_mixer beside it. Otherwise use dataset_config, dataset_train_split and dataset_test_split.");
    }
    return std::move(config_);
  }

 private:
  Json take(const char* key) {
    const Json value = config_.value(key, Json());
    if (!value.is_null()) key_ = key;
    config_.erase(key);
    return value;
  }

  [[noreturn]] void fail(const std::string& what) const {
    const auto line = source_.lines.find(key_);
    refuse("{}{}: {} {}", source_.origin, line == source_.lines.end() ? "" : fmt::format(": line {}", line->second),
           key_, what);
  }

  void set(const char* side, const Json& entries) {
    Json& data = config_["data"];
    if ((!data.is_null() && !data.is_object()) || data.contains(side))
      fail(fmt::format("and data.{} both name the data. Keep one.", side));
    if (!config_.value("dataset_name", Json()).is_null()) fail("and dataset_name both name the data. Keep one.");
    data[side] = entries;
  }

  // `names` goes from their name for each member to ours.
  Json renamed(const Json& sets, const std::map<std::string, std::string>& names) const {
    if (!sets.is_array() || sets.empty()) fail("must have a list of data sets.");
    Json entries = Json::array();
    for (const Json& theirs : sets) {
      if (!theirs.is_object())
        fail(fmt::format("has {} in its list, but each data set must be a mapping.", shown(theirs)));
      Json& entry = entries.emplace_back(Json::object());
      for (const auto& [name, value] : theirs.items()) {
        if (value.is_null()) continue;
        if (!names.contains(name)) {
          fail(fmt::format(
              "has {} in a data set, which shardwise does not take. Write the list as data.train, whose entries have "
              "path, config, split, fields, and either a fraction of their rows or a weight in the mixture. Files go "
              "into path.",
              shown(name)));
        }
        entry[names.at(name)] = value;
      }
    }
    return entries;
  }

  void read_trl(const Json& sets) {
    Json entries = renamed(
        sets,
        {{"path", "path"}, {"name", "config"}, {"split", "split"}, {"columns", "fields"}, {"data_files", "files"}});
    for (Json& entry : entries) {
      if (!entry.contains("files")) continue;
      constexpr std::array loaders{"json", "csv", "parquet", "arrow"};
      if (std::ranges::count(loaders, entry.value("path", Json())) == 0 || entry["files"].is_object())
        fail("has data_files that are not plainly local files. Download them, and name them in data.train.");
      entry["path"] = Json(entry["files"]);
      entry.erase("files");
    }
    set("train", entries);
  }

  // There a weight is the share of a set's rows that is taken.
  void read_mixture(const Json& mixture) {
    if (!mixture.is_object()) fail("must be a mapping with `datasets`.");
    set("train",
        renamed(
            mixture.value("datasets", Json()),
            {{"id", "path"}, {"config", "config"}, {"split", "split"}, {"columns", "fields"}, {"weight", "fraction"}}));
    for (const auto& [name, value] : mixture.items()) {
      if (name == "test_split_size") {
        config_.emplace(name, value);
      } else if (name == "seed") {
        config_["data"].emplace("fraction_seed", value);
      } else if (name != "datasets") {
        fail(fmt::format("has {}, but it takes only datasets, seed and test_split_size.", shown(name)));
      }
    }
  }

  bool is_for_training(const std::string& split) const {
    if (split.find("train") != std::string::npos) return true;
    if (split.find("test") == std::string::npos)
      fail(fmt::format("has the split {}, whose name has neither train nor test.", shown(split)));
    return false;
  }

  static std::string first_share_of(const std::string& split, double share) {
    return share < 1 ? fmt::format("{}[:{:.8g}%]", split, 100 * share) : split;
  }

  // Each set gives the first rows of its training splits, and all of its test splits.
  void read_mixer(const Json& mixer) {
    const Json splits = config_.value("dataset_splits", Json::array({"train", "test"}));
    const Json configs = config_.value("dataset_configs", Json());
    for (const char* key : {"dataset_splits", "dataset_configs"}) config_.erase(key);
    if (!mixer.is_object() || mixer.empty()) fail("must map each data set to the share of it that is taken.");
    if (!splits.is_array() ||
        !std::all_of(splits.begin(), splits.end(), [](const Json& split) { return split.is_string(); }))
      fail("needs a list of names in dataset_splits.");
    if (!configs.is_null() && (!configs.is_array() || configs.size() != 1 || mixer.size() != 1))
      fail(
          "has dataset_configs for several sets. Write them as data.train, whose entries have path, config, split and "
          "fraction.");
    std::map<std::string, Json> sides;
    for (const auto& [name, share] : mixer.items()) {
      if (!share.is_number() || share < 0 || share > 1)
        fail(fmt::format("gives {} the share {}, but it must be from 0 to 1.", shown(name), shown(share)));
      for (const std::string split : splits) {
        const bool trains = is_for_training(split);
        if (trains && share == 0) continue;
        Json entry = {{"path", name}, {"split", trains ? first_share_of(split, share) : split}};
        if (!configs.is_null()) entry["config"] = configs[0];
        sides[trains ? "train" : "eval"].push_back(entry);
      }
    }
    for (const auto& [side, entries] : sides) set(side.c_str(), entries);
  }

  const Source& source_;
  Json config_;
  std::string key_;  // that is being read
};

}  // namespace

Json with_our_data_keys(const Source& source) { return MixtureReader(source).run(); }

}  // namespace shardwise
