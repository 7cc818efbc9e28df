// Derives the waits between streams from the addresses that ops read and write.
#pragma once

#include <vector>

#include "runtime/plan/placement.h"
#include "runtime/plan/plan.h"

namespace shardwise {

// For each op, the ops of other streams that must finish first; none is implied by the others. Each is meant in its
// latest launch. So one that stands later in the plan is that of the lap or the run before, which may be under way.
using Waits = std::vector<std::vector<int>>;

Waits derive_waits(const Plan& plan, const Placement& placement);
// As if no two buffers shared memory.
Waits derive_waits_without_reuse(const Plan& plan);

}  // namespace shardwise
