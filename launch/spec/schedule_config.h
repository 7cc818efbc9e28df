// Reads the learning rate schedule: DeepSpeed's `scheduler`, or the Trainer's lr_scheduler_type and warm-up.
#pragma once

#include <optional>

#include "launch/config/settings.h"
#include "sharding/training/learning_rate.h"

namespace shardwise {

// The run's `steps` may be unknown to `plan`.
LearningRateSchedule read_schedule(const Settings& settings, std::optional<int64_t> steps);

}  // namespace shardwise
