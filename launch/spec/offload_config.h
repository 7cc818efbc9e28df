// The two offload sections of `zero_optimization`: the device, the shares and the disk's folder.
#pragma once

#include <optional>
#include <string>

#include "launch/config/config.h"
#include "sharding/planner/planner.h"

namespace shardwise {

constexpr const char* optimizer_offload = "zero_optimization.offload_optimizer.";
constexpr const char* parameter_offload = "zero_optimization.offload_param.";

// It needs the strategy's stage.
void read_offloads(Config& config, Strategy& strategy);

// The keys that state a strategy's offloads, as a flat object. Shares that do not apply are null.
Json offload_keys(const Strategy& strategy);

// The folder that either section names. It refuses a strategy that uses a disk without one.
std::optional<Path> read_nvme_path(Config& config, const Strategy& strategy, const SearchSpace& search_space);

}  // namespace shardwise
