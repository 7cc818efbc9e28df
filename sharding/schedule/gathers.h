// The all-gathers that bring unsharded weights to the device. Each is prefetched one unit ahead of its use.
#pragma once

#include <cstddef>
#include <map>
#include <vector>

#include "sharding/schedule/plan_builder.h"

namespace shardwise {

// Stage 0: nothing is gathered.
// Stages 1 and 2: the other ranks' updated shards are gathered in place, before a bucket's first use in the next step.
// There the all-gather overlaps with the forward pass, whereas right after the update it would overlap with nothing. A
// frozen bucket never changes, and is not gathered.
// Stage 3: a bucket is gathered into a temporary buffer for each use.
// Stage 3 with groups: the first use also updates the rank's shard from the other groups. Every use gathers within the
// group.
// A quantised bucket travels packed, and is dequantised just before each visit.
class Gathers {
 public:
  // `needs` lists the buckets that each visit reads. `replicas_stale`: other ranks have updated their shards.
  Gathers(PlanBuilder& builder, std::vector<std::vector<int>> needs, bool replicas_stale);

  // Returns the unsharded buckets for the next visit, and prefetches the buckets of the visit after it.
  std::vector<Region> next();
  // The buffers that later visits may read without another all-gather.
  std::vector<Region> carried() const;

 private:
  void prefetch(size_t visit);
  Region gather(int bucket);
  Region dequantize(int bucket);

  PlanBuilder& builder_;
  std::vector<std::vector<int>> needs_;
  bool replicas_stale_;
  size_t visit_ = 0;
  size_t prefetched_ = 0;
  std::vector<Region> whole_;          // by bucket
  std::vector<size_t> last_need_;      // by bucket
  std::map<int, Region> dequantized_;  // the latest visit's quantised buckets
};

// Gathers the weights that other ranks have updated, outside a training step. The plan may be empty.
Plan refresh_plan(const Job& job);

}  // namespace shardwise
