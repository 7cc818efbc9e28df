// The advice when no strategy fits: more ranks, more hosts, or training less.
#pragma once

#include <string>

#include "launch/spec/memory_check.h"

namespace shardwise {

// It gives the nearest strategy, the ranks that would be enough, and whether LoRA or QLoRA would fit.
std::string describe_shortfall(const StatedRun& stated, const AvailableMemory& available,
                               const PlanningProblem& problem);

}  // namespace shardwise
