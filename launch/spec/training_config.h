// Reads the keys that say what a run learns: its length, its schedule, the loss scale and the
// evaluations.
#pragma once

#include <optional>

#include "launch/config/settings.h"
#include "launch/inputs/data_config.h"
#include "sharding/training/training.h"

namespace shardwise {

// For a run that keeps the checkpoint with the best evaluation.
struct BestOptions {
  std::string metric = "eval_loss";
  bool greater_is_better = false;
  bool becomes_final = false;
};

struct TrainingSpec {
  // Both count from the run's beginning. They are unknown if they depend on a training set that was not opened.
  std::optional<int64_t> samples{};
  std::optional<int64_t> steps{};
  bool starts_beyond_end = false;  // it resumes after more steps or epochs than it asks for
  TrainingSettings settings{};
  bool evaluates = false;
  std::optional<BestOptions> best{};
};

// The length, and with it the schedule, depends on the `start`, since a run may resume with another batch size.
TrainingSpec read_training(const Settings& settings, const Data& data, const Model& model, DType type,
                           int64_t batch_size, const TrainingState& start);

// Refuses a run whose every step has a learning rate of 0.
void check_learning_rate_rises(const Settings& settings, const TrainingSpec& training);

}  // namespace shardwise
