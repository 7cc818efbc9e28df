// The advice when no strategy fits: more ranks, more hosts, a disk, smaller state, or training less.
#pragma once

#include <string>

#include "launch/spec/memory_check.h"

namespace shardwise {

// It gives the nearest strategy, the ranks that would be enough, and which of the other ways would fit.
std::string describe_shortfall(const RunSpec& spec, const AvailableMemory& available, const PlanningProblem& problem);

}  // namespace shardwise
