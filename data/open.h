// Opens files as the kind of set that they hold.
#pragma once

#include <memory>
#include <vector>

#include "data/dataset.h"
#include "data/files/options.h"

namespace shardwise {

// Whether each row of a file is a sample of its own, rather than part of a stream. For a file that does not exist, its
// name decides.
bool holds_rows(const Path& path, const DataOptions& options = {});

// Refuses a set with no sample or no target.
std::unique_ptr<Dataset> open_dataset(const std::vector<Path>& files, const DataOptions& options);

}  // namespace shardwise
