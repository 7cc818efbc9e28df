#include "sharding/training/learning_rate.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace shardwise {

double LearningRateSchedule::rate(int64_t update) const {
  if (shape == Shape::constant) return peak;
  // DeepSpeed moves its scheduler after each update, starting from -1, so it runs two behind.
  const auto at = static_cast<double>(update - 2);
  const auto warmup = static_cast<double>(std::max<int64_t>(2, warmup_steps));
  if (at < 0) return shape == Shape::warmup_cosine ? 0 : start;
  if (at < warmup) return start + (peak - start) * (linear_warmup ? at / warmup : std::log(at + 1) / std::log(warmup));
  if (shape == Shape::warmup) return peak;

  const auto total = static_cast<double>(total_steps);
  const double span = std::max(1.0, total - warmup);
  if (shape == Shape::warmup_decay) return start + (peak - start) * std::max(0.0, (total - at) / span);
  const double progress = std::min(1.0, (at - warmup + 1) / span);
  return end + (peak - end) * (1 + std::cos(std::numbers::pi * progress)) / 2;
}

}  // namespace shardwise
