// TRL's packing: each sample is a bin of whole rows, filled by best fit in order of falling length.
#pragma once

#include <memory>
#include <span>
#include <vector>

#include "data/dataset.h"

namespace shardwise {

class BinnedSet final : public Dataset {
 public:
  // A bin takes `capacity` tokens, where a row's last token counts although it is only a target.
  BinnedSet(std::shared_ptr<const Dataset> rows, int64_t capacity);

  int64_t count() const override { return std::ssize(starts_) - 1; }
  SampleShape shape(int64_t index) const override;
  void read(int64_t index, const NamedTensors& inputs) const override;

  int64_t longest_sample() const override { return longest_; }
  int64_t longest_row() const override { return rows_->longest_row(); }
  RowLengths lengths() const override;
  bool is_worth_showing() const override { return rows_->is_worth_showing(); }
  std::string summary() const override;
  std::string fingerprint(Coverage coverage) const override;
  void check(const Samples& run, int rank, int ranks) const override { rows_->check(run, rank, ranks); }

 private:
  std::span<const int64_t> rows_of(int64_t bin) const;

  void add_bins(int64_t first, int64_t end);

  std::shared_ptr<const Dataset> rows_;
  int64_t capacity_;
  int64_t longest_ = 0;
  std::vector<int64_t> members_;    // the rows, bin by bin
  std::vector<int64_t> starts_{0};  // of each bin in that list, and its end
};

}  // namespace shardwise
