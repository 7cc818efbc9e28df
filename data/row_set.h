// Files in which each row is one sample: conversations, prompts with completions, or ids with labels.
#pragma once

#include <vector>

#include "data/cache.h"
#include "data/dataset.h"

namespace shardwise {

// Rows stay in the cache's files, so that memory does not grow with their number.
class RowSet final : public Dataset {
 public:
  RowSet(const std::vector<Path>& paths, const DataOptions& options);

  int64_t count() const override { return starts_.back(); }
  SampleShape shape(int64_t index) const override;
  void read(int64_t index, const NamedTensors& inputs) const override;

  int64_t longest_sample() const override { return longest_; }
  bool has_text() const override;
  std::string summary() const override;
  std::string fingerprint() const override;
  void check(const Samples& /*run*/, int /*rank*/, int /*ranks*/) const override {}  // tokenising has

 private:
  struct Token {
    int32_t id;
    int32_t label;
  };
  std::pair<const CachedFile&, CachedFile::Row> find(int64_t index) const;
  // As far as the row is kept.
  std::vector<Token> tokens_of(const CachedFile& file, const CachedFile::Row& row) const;
  SampleShape shape_of(const CachedFile& file, const CachedFile::Row& row) const;

  int64_t vocabulary_;
  int64_t length_;
  std::vector<CachedFile> files_;
  std::vector<int64_t> starts_{0};  // each file's first row, and the end
  int64_t longest_ = 0;
  int64_t cut_rows_ = 0;
  int64_t idle_rows_ = 0;  // without a target
};

}  // namespace shardwise
