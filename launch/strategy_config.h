// The keys that say how a step is carried out: batch sizes, precision, stage, offload, recompute and waves.
#pragma once

#include <string>
#include <vector>

#include "launch/hardware.h"
#include "launch/settings.h"
#include "sharding/strategy.h"

namespace shardwise {

// All but the sequence length, which may depend on the data.
Strategy read_strategy(Settings& settings, int ranks, int blocks, const Hardware& hardware);

// The --set arguments that turn one strategy into another.
std::vector<std::string> assignments_between(const Strategy& from, const Strategy& to, const Json& resolved);

// For "fp32", "bf16" or "fp16".
DType type_named(const std::string& name);

}  // namespace shardwise
