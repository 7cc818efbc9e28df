// Derives the waits between streams from the addresses that ops read and write.
#pragma once

#include <vector>

#include "runtime/plan/placement.h"
#include "runtime/plan/plan.h"

namespace shardwise {

// For each op, the ops of other streams that must finish first; none is implied by the others.
// An op that stands later in the plan is meant in the previous run, which may still be under way.
using Waits = std::vector<std::vector<int>>;

Waits derive_waits(const Plan& plan, const Placement& placement);

}  // namespace shardwise
