// What the ranks add up together at the end of a step: the model's terms, the gradient's norm, and requests to save or
// stop.
#pragma once

#include <vector>

#include "runtime/collectives/tree.h"
#include "sharding/schedule/gradients.h"

namespace shardwise {

class StepTotals {
 public:
  explicit StepTotals(PlanBuilder& builder);

  // The sums in this rank's RankTotals.
  Region terms() const;
  Squares squares() const;

  // Every rank computes the same norm and overflow flag from the same numbers. Returns the StepResult on the device.
  // Its copy on the host is the plan's result.
  Region finalize_step();

 private:
  int64_t level_bytes() const;
  Region own_totals() const;
  void note_request();
  Region gather_level(size_t level, const Region& below);
  Volume volume_of(size_t level) const;

  PlanBuilder& builder_;
  std::vector<TreeLevel> levels_;
  int64_t totals_bytes_;  // of one rank
  Region first_level_;    // one RankTotals for each rank of the first level. This rank adds to its own.
};

}  // namespace shardwise
