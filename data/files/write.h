// Writes the ids of tokenised files for other programs, or for later runs. Neither function replaces a file of another
// kind than it writes.
#pragma once

#include <cstdint>
#include <vector>

#include "data/files/options.h"

namespace shardwise {

// Tokenises files of text, or of rows of text, into one llm.c shard. Returns its number of tokens.
int64_t write_shard(const Path& output, const std::vector<Path>& inputs, const DataOptions& options);

// Tokenises files of JSON rows into JSON Lines of input_ids and labels. Returns its number of rows.
int64_t write_id_rows(const Path& output, const std::vector<Path>& inputs, const DataOptions& options);

}  // namespace shardwise
