// JSON Lines in which each row is one sample: `input_ids`, with optional `labels` and `attention_mask`.
#pragma once

#include <cstdint>
#include <vector>

#include "data/dataset.h"

namespace shardwise {

// Opening parses and checks every row, and keeps only where it lies and how long it is.
class JsonRows final : public Dataset {
 public:
  JsonRows(const std::vector<Path>& paths, const DataOptions& options);

  int64_t count() const override { return std::ssize(rows_); }
  SampleShape shape(int64_t index) const override { return {rows_[index].tokens, rows_[index].targets}; }
  void read(int64_t index, const NamedTensors& inputs) const override;

  int64_t longest_sample() const override { return longest_; }
  bool has_text() const override { return false; }
  std::string summary() const override;
  void check(const Samples& /*run*/, int /*rank*/, int /*ranks*/) const override {}  // opening has

 private:
  struct Row {
    std::string_view text;
    int32_t file = 0;
    int32_t tokens = 0;
    int32_t targets = 0;
  };

  void index_file(int32_t file);

  DataOptions options_;
  std::vector<MappedFile> files_;
  std::vector<Row> rows_;
  int64_t longest_ = 0;
  int64_t cut_rows_ = 0;
};

}  // namespace shardwise
