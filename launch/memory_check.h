// Refuses a job that cannot fit, before anything is allocated.
#pragma once

#include <optional>

#include "launch/setup.h"
#include "runtime/host_limits.h"

namespace shardwise {

// The memory that is free on a host, and how many ranks share it.
struct HostMemory {
  FreeMemory free{};
  int64_t ranks = 1;
};

// Against the config's limits and, if given, the host's. The error shows the plan and settings that would fit.
void check_memory(const Setup& setup, const MemoryUse& memory, const std::optional<HostMemory>& host);

}  // namespace shardwise
