// DeepSpeed's warm-up schedules, step for step.
#pragma once

#include <cstdint>

namespace shardwise {

struct LearningRateSchedule {
  // After the warm-up: stay at the peak, decay linearly to `start`, or decay along a cosine to `end`.
  enum class Shape : uint8_t { constant, warmup, warmup_decay, warmup_cosine };

  Shape shape = Shape::constant;
  double peak = 1e-3;
  double start = 0;
  double end = 0;
  int64_t warmup_steps = 0;
  int64_t total_steps = 0;
  bool linear_warmup = false;  // else logarithmic

  // The learning rate of an update. Updates count from 1, and a skipped step does not count.
  double rate(int64_t update) const;
};

}  // namespace shardwise
