// Settles a run's strategy: the stated one, or with `strategy: "auto"` the planner's choice. It also decides
// whether saves go in the background.
#pragma once

#include "launch/spec/memory_check.h"
#include "launch/spec/run_spec.h"

namespace shardwise {

// Every rank calls it with what is available to itself, and rank 0 chooses for the rank that has least. It throws
// SharedError if the planner finds nothing that fits.
void settle_strategy(RunSpec& spec, const AvailableMemory& available, Communicator& communicator);

}  // namespace shardwise
