// Refuses a job that cannot fit, before anything is allocated, and says what would.
#pragma once

#include <optional>
#include <string>

#include "launch/spec/run_spec.h"
#include "runtime/cpu/host_limits.h"

namespace shardwise {

// The free memory, as far as it is known.
struct AvailableMemory {
  std::optional<FreeMemory> host{};
  int64_t ranks = 1;  // that share the host
  std::optional<int64_t> gpu{};
  bool planned = false;  // the figures come from a hardware file, and its reserve has been taken off already
};

// What the hardware file, if there is one, gives for the limits that the config does not state.
AvailableMemory planned_memory(const StatedRun& stated);

// The config's limits, or what is available where that is less.
MemoryLimits limits_within(const StatedRun& stated, const AvailableMemory& available);

PlanningProblem planning_problem(const SettledJob& given, const SearchSpace& search_space, const MemoryLimits& limits);

// For a problem in which nothing fits: the nearest strategy, and the number of ranks that would be enough.
std::string describe_shortfall(const StatedRun& stated, const AvailableMemory& available,
                               const PlanningProblem& problem);

// The error shows the plan's memory, and the planner's fastest strategies that fit.
void check_memory(const SettledJob& settled, const Forecast& forecast, AvailableMemory available);

}  // namespace shardwise
