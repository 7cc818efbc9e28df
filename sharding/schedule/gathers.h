// The all-gathers that bring unsharded weights to the device. Each is prefetched one unit ahead of its use.
#pragma once

#include <cstddef>
#include <map>
#include <vector>

#include "sharding/schedule/plan_builder.h"

namespace shardwise {

// Stage 0: nothing is gathered. Stage 3: a bucket is gathered for each use into a buffer that dies with it.
// Stages 1 and 2: the others' updated shards are gathered in place before a bucket's first use in a step, which
// overlaps with the forward pass; after the update there would be nothing to overlap with. A frozen bucket
// never changes, so they do not gather it at all.
// Stage 3 with groups does both: the first use brings the rank's part up to date from the other groups, and every use
// gathers within the group.
// A quantised bucket travels packed, and is dequantised just before each visit.
class Gathers {
 public:
  // `needs` lists the buckets that each visit reads. `replicas_stale`: other ranks have updated their shards.
  Gathers(PlanBuilder& builder, std::vector<std::vector<int>> needs, bool replicas_stale);

  // Returns the unsharded buckets for the next visit, and starts to gather those for the one after.
  std::vector<Region> next();
  // All that later visits may read without another gather.
  std::vector<Region> carried() const;

 private:
  void supply(size_t visit);
  Region gather(int bucket);
  Region dequantize(int bucket);

  PlanBuilder& builder_;
  std::vector<std::vector<int>> needs_;
  bool replicas_stale_;
  size_t visit_ = 0;
  size_t supplied_ = 0;
  std::vector<Region> whole_;          // by bucket
  std::vector<size_t> last_need_;      // by bucket
  std::map<int, Region> dequantized_;  // the latest visit's quantised buckets
};

// Outside a step, gathers those of a rank's weights that other ranks update. It may have no ops.
Plan refresh_plan(const Job& job);

}  // namespace shardwise
