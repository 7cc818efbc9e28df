// Refuses a job that cannot fit, before anything is allocated.
#pragma once

#include <optional>

#include "launch/spec/run_spec.h"
#include "runtime/cpu/host_limits.h"

namespace shardwise {

// What is free, as far as that is known.
struct AvailableMemory {
  std::optional<FreeMemory> host{};
  int64_t ranks = 1;  // that share the host
  std::optional<int64_t> gpu{};
  bool planned = false;  // the figures are a hardware file's, whose reserve is taken off already
};

// Those of the hardware file, if there is one, for the limits that the config does not state.
AvailableMemory planned_memory(const RunSpec& spec);

// The config's limits, or what is free where that is less.
MemoryLimits limits_within(const RunSpec& spec, const AvailableMemory& available);

// Against the config's limits and what is free. The error shows the plan and settings that would fit.
void check_memory(const RunSpec& spec, const MemoryUse& memory, const AvailableMemory& available);

}  // namespace shardwise
