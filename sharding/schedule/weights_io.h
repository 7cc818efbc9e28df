// The plans that fill a job's state and empty it again, a slice at a time: no rank holds more than its share.
#pragma once

#include <array>

#include "runtime/plan/plan.h"
#include "runtime/weights.h"
#include "sharding/job.h"

namespace shardwise {

// Takes a WeightSource, and asks it for this rank's share only. The moments start at zero.
Plan load_plan(const Job& job);

// The master weights, then Adam's two moments.
constexpr int64_t state_kinds = 3;
using StateSource = std::array<WeightSource, state_kinds>;
using StateSink = std::array<WeightSink, state_kinds>;

// Takes a StateSource, and follows load_plan.
Plan load_moments_plan(const Job& job);

// Takes a StateSink. Each rank's gets its own shard of every bucket, at any stage. It has no collective.
Plan save_state_plan(const Job& job);

// Takes a WeightSink. Rank 0's gets every master weight once.
Plan save_plan(const Job& job);

}  // namespace shardwise
