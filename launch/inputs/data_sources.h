// What data.train and data.eval name, and the files that they stand for.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "data/dataset.h"
#include "data/rows/columns.h"
#include "launch/config/settings.h"
#include "launch/inputs/hub_client.h"

namespace shardwise {

// In place of files, it stands for seeded random tokens.
constexpr const char* random_data_name = "random";

// Files that are opened together, as one set.
struct DataSource {
  bool is_random() const { return entries.size() == 1 && entries.front() == random_data_name; }
  // Whether it names a folder or a set on the hub.
  bool has_splits() const;

  std::vector<std::string> entries{};  // files, globs, folders and hub names
  Columns columns{};
  std::optional<double> weight{};  // either all of data.train's sources have one, or none has
  std::string name{};              // of one of several evaluation sets
  SplitChoice split{};
  bool names_part = false;            // Its entry has a config, or a split other than train.
  std::string slice{};                // such as ":10%", from the split train[:10%]
  double fraction = 1;                // of its samples, which are drawn
  std::vector<std::string> fields{};  // If there are any, its rows keep only these.
};

// Each is empty if the config names no such data.
std::vector<DataSource> training_sources(const DataSettings& data);
std::vector<DataSource> evaluation_sources(const Settings& settings);

// It throws InputError in words that follow "..., but ", as does the function below.
std::vector<Path> locate_files(const DataSource& source, HubClient& client, Hub& hub, bool offline);
// The part of the opened files that the source's slice and fraction leave.
std::shared_ptr<const Dataset> part_taken(const DataSource& source, std::shared_ptr<const Dataset> set, bool has_rows,
                                          uint64_t seed);

}  // namespace shardwise
