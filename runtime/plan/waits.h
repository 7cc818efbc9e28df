// Derives the waits between streams from the addresses that ops read and write.
#pragma once

#include <vector>

#include "runtime/plan/placement.h"
#include "runtime/plan/plan.h"

namespace shardwise {

// For each op, the fewest ops of other streams that must finish first. An entry means that op's latest launch. So an
// entry that stands later in the plan means its launch in the previous lap or run, which may still be under way.
using Waits = std::vector<std::vector<int>>;

Waits derive_waits(const Plan& plan, const Placement& placement);
// As if no two buffers shared memory.
Waits derive_waits_without_reuse(const Plan& plan);

}  // namespace shardwise
