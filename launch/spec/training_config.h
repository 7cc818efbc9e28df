// The keys that say what a run learns: its length, the optimizer, the schedule and the loss scale.
#pragma once

#include <cstdint>
#include <optional>

#include "launch/config/config.h"
#include "sharding/training/training.h"

namespace shardwise {

// The samples that the run trains on, repeats included. None if that depends on a set of unknown size.
std::optional<int64_t> read_run_length(Config& config, int64_t batch_size, std::optional<int64_t> set_size,
                                       const TrainingState& start);

TrainingSettings read_training(Config& config, DType type, std::optional<int64_t> steps, bool evaluates);

}  // namespace shardwise
