// `strategy: "auto"`: the planner's choice made a Setup's own, and explained.
#pragma once

#include "launch/spec/memory_check.h"
#include "launch/spec/run_spec.h"

namespace shardwise {

// Every rank calls it with its own room. Rank 0 chooses, for the least room of any. Throws SharedError if nothing fits.
void settle_strategy(Setup& setup, const Room& room, Communicator& communicator);

}  // namespace shardwise
