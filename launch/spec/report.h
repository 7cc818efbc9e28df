// What was decided and what it will take, for people and as JSON.
#pragma once

#include <string>

#include "launch/spec/run_spec.h"
#include "sharding/engine.h"

namespace shardwise {

// One line each for the model, the data, the device, the precision, the batch, the rate and the strategy.
std::string describe_setup(const RunSpec& spec);

// All that the planner chooses, in one line.
std::string describe_choice(const Strategy& strategy);

// Both arenas of the largest rank, purpose by purpose, with bars.
std::string memory_table(const MemoryUse& memory);

// "device 1.20 GiB + host 3.00 GiB"
std::string arena_sizes(const MemoryUse& memory);

std::string describe_traffic(const Job& job, const Traffic& traffic);

Json plan_json(const RunSpec& spec, const Forecast& forecast);

}  // namespace shardwise
