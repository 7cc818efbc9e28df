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
  std::optional<int64_t> disk{};    // in nvme_path, which the host's ranks share too
  std::optional<int64_t> pinned{};  // what a rank can pin. It is known only once the driver has refused more
  bool planned = false;             // the figures come from a hardware file, and its reserve has been taken off already
  bool host_is_assumed = false;     // by that file, and not stated with --host-memory
  int64_t whole_host = 0;           // of a plan: all of the RAM, of which `host` is what the system leaves
};

// What the hardware file, if there is one, gives for the limits that the config does not state. `host_bytes` replaces
// its host's memory.
AvailableMemory planned_memory(const RunSpec& spec, std::optional<int64_t> host_bytes = {});
// The memory of the host that a plan is for. Empty if the plan has no such limit.
std::string describe_planned_host(const AvailableMemory& available);

// The config's limits, or what is available where that is less.
MemoryLimits limits_within(const RunSpec& spec, const AvailableMemory& available);

PlanningProblem planning_problem(const Platform& platform, const Job& job, const SearchSpace& search_space,
                                 const MemoryLimits& limits);

// The error shows the plan's memory, and the planner's fastest strategies that fit.
void check_memory(const RunSpec& spec, const Forecast& forecast, AvailableMemory available);

}  // namespace shardwise
