// The order of a step's ops, for every stage. Both plans take StepArguments and leave a StepResult as their result.
#pragma once

#include "runtime/plan/plan.h"
#include "sharding/job.h"

namespace shardwise {

// strategy.batch.accumulation micro-batches, or fewer, and the update. It writes at most six waves, and loops over the
// rest.
Plan training_plan(const Job& job);
Plan training_plan(const Job& job, int64_t accumulation);

// The same launches without a loop, so with one op for each. Timelines need that.
Plan unrolled_training_plan(const Job& job, int64_t accumulation);

// One wave, forward only. It has no gradient buffer, and relies on refresh_plan.
Plan evaluation_plan(const Job& job);

}  // namespace shardwise
