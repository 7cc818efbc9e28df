// A plan being written. Every plan of a job starts by declaring the same persistent buffers, and so finds them at the
// same addresses.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "offload/disk_staging.h"
#include "offload/tensor_runs.h"
#include "sharding/job.h"

namespace shardwise {

// The loop of a long step has two waves in each lap. One wave is not enough: a wave's inputs arrive while the previous
// wave's inputs are still in use, so the two need different addresses.
constexpr int64_t waves_per_lap = 2;

// The buffers that a BucketStorage describes.
struct BucketBuffers {
  Region weights{};
  Region owned_weights{};        // the part that this rank loads and updates
  int64_t first_owned = 0;       // where that starts in the bucket
  std::vector<Region> states{};  // in the order of BucketStorage::states, so the master weights come first
};

struct PlanBuilder {
  explicit PlanBuilder(const Job& its_job);
  PlanBuilder(const PlanBuilder&) = delete;
  PlanBuilder& operator=(const PlanBuilder&) = delete;

  // This rank's shard of a region that is divided among all ranks.
  Region own_part(const Region& whole) const;
  // `part` may already be slot_in(team, whole).
  void all_gather(std::string name, const Team& team, const Region& whole, const Region& part);
  // Gathers every rank's own_part() in place: first between the groups, and then within each group.
  void all_gather(const std::string& name, const Region& whole);

  const Job& job;
  Plan plan;
  DiskStaging disk;          // for all disk transfers except those of weight_reads
  DiskStaging weight_reads;  // for all-gathers, which must not queue behind the previous step's update
  std::vector<BucketBuffers> buckets;
  Region workspace;      // of the kernels
  Region staged_inputs;  // one micro-batch on its way to the device
  Region host_result;    // the StepResult that the launching thread reads
  Region snapshot;       // with background saves: this rank's shard of every state
};

// This rank's shard of a region that is divided among the members of a team.
Region slot_in(const Team& team, const Region& whole);

// The tensors in a range of a bucket.
TensorRuns tensor_runs(const Bucket& bucket, int64_t first, int64_t count);

}  // namespace shardwise
