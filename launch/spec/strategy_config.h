// Reads the keys that say how a step is carried out: batch sizes, precision, stage, offload, recompute and waves.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "launch/config/settings.h"
#include "launch/hardware/hardware.h"
#include "models/description.h"
#include "sharding/planner/planner.h"

namespace shardwise {

// With `strategy` "auto", returns the choices that the config leaves to the planner.
std::optional<SearchSpace> read_search_space(const Settings& settings, int blocks);

// Without the choices that would change a reproducible run, or that the model or the machine does not have.
SearchSpace narrowed(SearchSpace search_space, const Strategy& given, const ModelDescription& model, bool has_disk);

// Reads all but what depends on the data. What `search_space` leaves open gets a placeholder.
Strategy read_strategy(const Settings& settings, int ranks, int blocks, const Hardware& hardware,
                       const SearchSpace& search_space = {});

// Completes a strategy for rows of these lengths.
Strategy fitted_to_rows(Strategy strategy, const Settings& settings, int64_t longest, const RowLengths& lengths,
                        int ranks);

// A strategy's value for tile_mlp.
Json tile_value(const Strategy& strategy);

// The --set arguments that turn one strategy, which these settings gave, into another.
std::vector<std::string> assignments_between(const Strategy& from, const Strategy& to, const Settings& settings);

// Whether tile_mlp has an effect. Blocks that are written by hand, or that PyTorch runs, have no tiles.
bool has_tiles(const ModelDescription& model);

}  // namespace shardwise
