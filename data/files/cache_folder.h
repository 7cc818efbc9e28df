// The folder of tokenised files and remembered hashes: where it is, who may read it, and what is removed from it.
#pragma once

#include <cstdint>
#include <string>

#include "runtime/io/steady_file.h"

namespace shardwise {

// $SHARDWISE_CACHE, else shardwise/ in the user's cache folder, else a folder of the user's own among the temporary
// files.
Path default_cache();
// Makes the folder, for its owner alone, unless it exists. Returns whether it can be written.
bool prepare_cache(const Path& cache);

// Hashes a file, or a part of it, and tells the file that digest. For a large file the answer is kept in the cache
// until the file is touched. An empty `cache` stands for the default.
std::string content_hash(const SteadyFile& file, const Path& cache, int64_t offset = 0, int64_t bytes = INT64_MAX);
// Hashes the file again, whatever the cache says.
std::string fresh_content_hash(const SteadyFile& file, const Path& cache, int64_t offset = 0,
                               int64_t bytes = INT64_MAX);
// For a file that ends with the digest of all its other bytes.
constexpr int64_t digest_bytes = 32;
bool has_right_checksum(const SteadyFile& file, const Path& cache);

// Notes that a tokenised file is in use now.
void mark_as_used(const Path& entry);

struct CacheContents {
  int64_t tokenised_files = 0;
  int64_t bytes = 0;
};
// The functions below touch no file that shardwise has not made, and remove none that a run has open.
CacheContents inspect_cache(const Path& cache);
void clear_cache(const Path& cache);
// Removes what interrupted runs have left, and what has not been used for 30 days. While more than `most_bytes` are
// left, it removes the tokenised file that has gone unused for longest, but none that was used since `spared_since`.
void trim_cache(const Path& cache, int64_t most_bytes, std::filesystem::file_time_type spared_since);

}  // namespace shardwise
