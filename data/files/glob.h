// Finds the files that a config or a command line names.
#pragma once

#include <string>
#include <vector>

#include "runtime/io/file.h"

namespace shardwise {

// Each entry is a file or, if no file has that name, a glob, whose matches are sorted. In a glob, ** stands for any
// number of folders. A Megatron set may be named by its .bin, its .idx or neither ending, and is returned as its .bin.
// A folder from the datasets library's save_to_disk stands for its Arrow files. If it has several splits, exactly one
// of `splits` must be among them. An entry that finds nothing is refused in words that follow "..., but ".
std::vector<Path> find_files(const std::vector<std::string>& entries,
                             const std::vector<std::string>& splits = {"train"});

}  // namespace shardwise
