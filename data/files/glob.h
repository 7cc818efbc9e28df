// Finds the files that a config or a command line names.
#pragma once

#include <string>
#include <vector>

#include "data/files/splits.h"
#include "runtime/io/file.h"

namespace shardwise {

// Each entry is a file or, if no file has that name, a glob, whose matches are sorted. In a glob, ** stands for any
// number of folders. A Megatron set may be named by its .bin, its .idx or neither ending, and is returned as its .bin.
// A folder stands for the files of one split: of what the datasets library's save_to_disk wrote, or of a set as the hub
// has it. An entry that finds nothing is refused in words that follow "..., but ".
std::vector<Path> find_files(const std::vector<std::string>& entries, const SplitChoice& choice = {});

}  // namespace shardwise
