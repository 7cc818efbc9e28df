// Sets that a run draws from in given proportions, whatever their sizes.
#pragma once

#include <vector>

#include "data/joined_set.h"

namespace shardwise {

// The sets take turns evenly, so any stretch of a run has close to their proportions. Each goes through epochs of its
// own. The sample at a place follows from the place alone, so a run resumes exactly.
class Mixture final : public JoinedSet {
 public:
  // A set's share of the samples is its weight over the sum of all.
  Mixture(Datasets parts, const std::vector<double>& weights);

  std::string summary() const override;
  std::string fingerprint(Coverage coverage) const override;
  void check(const Samples& run, int rank, int ranks) const override;
  std::unique_ptr<const Samples> in_order(int64_t places, std::optional<uint64_t> seed) const override;

 private:
  double share_of(size_t part) const override;

  std::vector<int64_t> weights_;  // as whole numbers, so that every machine finds the same order
};

}  // namespace shardwise
