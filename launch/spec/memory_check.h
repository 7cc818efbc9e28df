// Refuses a job that cannot fit, before anything is allocated.
#pragma once

#include <optional>

#include "launch/spec/run_spec.h"
#include "runtime/cpu/host_limits.h"

namespace shardwise {

// What is free, as far as that is known.
struct Room {
  std::optional<FreeMemory> host{};
  int64_t ranks = 1;  // that share the host
  std::optional<int64_t> gpu{};
  bool planned = false;  // the figures are a hardware file's, whose reserve is taken off already
};

// Those of the hardware file, if there is one, for the limits that the config does not state.
Room planned_room(const Setup& setup);

// The config's limits, or what is free where that is less.
MemoryLimits limits_within(const Setup& setup, const Room& room);

// Against the config's limits and what is free. The error shows the plan and settings that would fit.
void check_memory(const Setup& setup, const MemoryUse& memory, const Room& room);

}  // namespace shardwise
