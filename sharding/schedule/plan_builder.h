// A plan being written, which starts with the job's lasting state: what each stage shards, and where it lives.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "offload/optimizer.h"
#include "runtime/plan/plan.h"
#include "sharding/job.h"

namespace shardwise {

struct BucketState {
  Region weights{};         // the whole bucket, or at stage 3 this rank's shard
  int64_t first_owned = 0;  // where in the bucket this rank's share starts; at stage 0 it owns all
  OptimizerShare owned{};   // a job that only evaluates has just the weights
};

struct PlanBuilder {
  explicit PlanBuilder(const Job& its_job);

  // This rank's part of a region that has one for every rank.
  Region own_part(const Region& whole) const;
  // `part` may already be own_part(whole).
  void all_gather(std::string name, const Region& whole, const Region& part);

  const Job& job;
  Plan plan;
  Space optimizer_space;
  std::vector<BucketState> buckets;
  Region workspace;      // the kernels'
  Region staged_inputs;  // one micro-batch on its way to the device
  Region host_result;    // what the launching thread reads of a step
};

}  // namespace shardwise
