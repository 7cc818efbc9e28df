// The keys that say how a step is carried out: batch sizes, precision, stage, offload, recompute and waves.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "launch/config/config.h"
#include "launch/hardware/hardware.h"
#include "sharding/planner/planner.h"

namespace shardwise {

// With `strategy` "auto", what is left unset.
std::optional<Freedom> read_freedom(Settings& settings, int blocks);

// All but the sequence length, which may depend on the data. What `freedom` leaves to the planner is only a start.
Strategy read_strategy(Settings& settings, int ranks, int blocks, const Hardware& hardware,
                       const Freedom& freedom = {});

// Puts the planner's choices into the resolved config.
void resolve_strategy(Settings& settings, const Strategy& strategy);

// The --set arguments that turn one strategy into another.
std::vector<std::string> assignments_between(const Strategy& from, const Strategy& to, const Json& resolved);

}  // namespace shardwise
