// Several sets as one, whose samples follow each other.
#pragma once

#include <memory>
#include <vector>

#include "data/dataset.h"

namespace shardwise {

using Datasets = std::vector<std::shared_ptr<const Dataset>>;

class JoinedSet : public Dataset {
 public:
  explicit JoinedSet(Datasets parts);

  int64_t count() const override { return starts_.back(); }
  SampleShape shape(int64_t index) const override;
  void read(int64_t index, const NamedTensors& inputs) const override;

  int64_t longest_sample() const override;
  RowLengths lengths() const override;
  bool is_worth_showing() const override { return parts_.front()->is_worth_showing(); }
  // A line for each part.
  std::string summary() const override;
  std::string fingerprint(Coverage coverage) const override;
  void check(const Samples& run, int rank, int ranks) const override;

 protected:
  const Datasets& parts() const { return parts_; }
  // How much of a run comes from a part.
  virtual double share_of(size_t part) const;

 private:
  size_t part_at(int64_t index) const;

  Datasets parts_;
  std::vector<int64_t> starts_{0};  // of each part, and the end
};

}  // namespace shardwise
