// `strategy: "auto"`: the planner's choice made a RunSpec's own, and explained.
#pragma once

#include "launch/spec/memory_check.h"
#include "launch/spec/run_spec.h"

namespace shardwise {

// Every rank calls it with its own room. Rank 0 chooses, for the least room of any. Throws SharedError if nothing fits.
void settle_strategy(RunSpec& spec, const AvailableMemory& available, Communicator& communicator);

}  // namespace shardwise
