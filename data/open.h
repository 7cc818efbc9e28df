// Finds the files that a config names, and opens them as the kind of set that they hold.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "data/dataset.h"
#include "data/files/options.h"

namespace shardwise {

// Each entry is a file or, if no file has that name, a glob, whose matches are sorted. A Megatron set may be named by
// its .bin, its .idx or neither ending, and is returned as its .bin. An entry that finds nothing is refused in words
// that follow "..., but ".
std::vector<Path> find_files(const std::vector<std::string>& entries);

// Whether each row of a file is a sample of its own, rather than part of a stream. For a file that does not exist, its
// name decides.
bool holds_rows(const Path& path, const DataOptions& options = {});

// Refuses a set with no sample or no target.
std::unique_ptr<Dataset> open_dataset(const std::vector<Path>& files, const DataOptions& options);

}  // namespace shardwise
