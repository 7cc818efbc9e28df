// The order of a step's ops, for every stage. Both plans take StepArguments and leave a StepResult as their result.
#pragma once

#include "runtime/plan/plan.h"
#include "sharding/job.h"

namespace shardwise {

// A training step of `accumulation` micro-batches, by default the strategy's. The plan has at most six waves written
// out, and a longer step loops.
Plan training_plan(const Job& job);
Plan training_plan(const Job& job, int64_t accumulation);

// The same step without a loop, so that each launch has its own op. Timelines need that.
Plan unrolled_training_plan(const Job& job, int64_t accumulation);

// One wave, forward only, without gradient buffers. After training, refresh_plan() must run first.
Plan evaluation_plan(const Job& job);

}  // namespace shardwise
