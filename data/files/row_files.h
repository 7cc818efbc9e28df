// The rows of several files, which stay in the cache, so that memory does not grow with their number.
#pragma once

#include <functional>
#include <vector>

#include "data/files/cache.h"
#include "runtime/row_lengths.h"

namespace shardwise {

class RowFiles {
 public:
  struct Token {
    int32_t id;
    int32_t label;
  };
  struct Place {
    // Returns the row's tokens, or the first `most` of them.
    std::vector<Token> tokens(int64_t most) const;

    const CachedFile& file;
    int64_t number;  // within the file
    CachedFile::Row row;
  };

  // `visit` gets each row once, with the place of its first target.
  RowFiles(const std::vector<Path>& paths, const DataOptions& options,
           const std::function<void(const Place&, int32_t first_target)>& visit);

  int64_t count() const { return starts_.back(); }
  Place find(int64_t index) const;
  const std::vector<CachedFile>& files() const { return files_; }
  std::string fingerprint(Coverage coverage) const;
  void visit_hashes(const std::function<void(int64_t row, uint64_t hash)>& visit) const;
  // Such as "2 JSON files".
  std::string describe_files() const;
  RowLengths mean_of(const RowLengths& sums) const;

 private:
  std::vector<CachedFile> files_;
  std::vector<int64_t> starts_{0};  // each file's first row, and the end
};

}  // namespace shardwise
