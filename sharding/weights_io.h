// The plans that fill a job's state and empty it again, a slice at a time: no rank holds more than its share.
#pragma once

#include "runtime/plan.h"
#include "sharding/job.h"

namespace shardwise {

// Takes a WeightSource, and asks it for this rank's share only. The moments start at zero.
Plan load_plan(const Job& job);

// Takes a WeightSink. Rank 0's gets every master weight once.
Plan save_plan(const Job& job);

}  // namespace shardwise
