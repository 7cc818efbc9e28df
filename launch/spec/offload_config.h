// The two offload sections of `zero_optimization`: the device, the shares and the disk's folder.
#pragma once

#include <optional>
#include <string>

#include "launch/config/settings.h"
#include "sharding/planner/planner.h"

namespace shardwise {

// It needs the strategy's stage.
void read_offloads(const StrategySettings& stated, Strategy& strategy);

// The keys that state a strategy's offloads, as a flat object. Shares that do not apply are null.
Json offload_keys(const Strategy& strategy);

// The folder that either section names. It refuses a strategy that uses a disk without one.
std::optional<Path> read_nvme_path(const StrategySettings& stated, const Strategy& strategy);

}  // namespace shardwise
