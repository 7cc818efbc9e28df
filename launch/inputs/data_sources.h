// What data.train and data.eval name, before any file is opened.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "data/rows/columns.h"
#include "launch/config/settings.h"

namespace shardwise {

// In place of files, it stands for seeded random tokens.
constexpr const char* random_data_name = "random";

// Files that are opened together, as one set.
struct DataSource {
  bool is_random() const { return entries.size() == 1 && entries.front() == random_data_name; }

  std::vector<std::string> entries{};  // files, globs and folders
  Columns columns{};
  std::optional<double> weight{};  // either all of data.train's sources have one, or none has
  std::string name{};              // of one of several evaluation sets
};

// For data.train or data.eval. Empty if that is not set.
std::vector<DataSource> read_sources(const Setting<Json>& files, const Columns& columns);

}  // namespace shardwise
