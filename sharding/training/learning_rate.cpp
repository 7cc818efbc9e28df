#include "sharding/training/learning_rate.h"

#include <algorithm>
#include <cmath>
#include <numbers>

namespace shardwise {
namespace {

// From 1 at 0 to 0 after half a cycle.
double falling_cosine(double cycles) { return (1 + std::cos(2 * std::numbers::pi * cycles)) / 2; }

double warmup_stable_decay(const TrainerSchedule& s, double step, double warmup, double total) {
  using Ramp = TrainerSchedule::Ramp;
  const auto falling = [](Ramp ramp, double progress, double cycles) {
    if (ramp == Ramp::cosine) return falling_cosine(cycles * progress);
    return 1 - (ramp == Ramp::linear ? progress : std::sqrt(progress));
  };
  if (step < warmup) return falling(s.rise, 1 - step / warmup, 0.5);
  const double decayed = step - warmup - s.stable_steps.value_or(total - warmup - s.decay_steps);
  if (decayed < 0) return 1;
  return decayed < s.decay_steps ? falling(s.fall, decayed / s.decay_steps, s.cycles) : 0;
}

}  // namespace

double TrainerSchedule::factor(double step, double warmup, double total) const {
  const auto above_floor = [&](double share) { return floor + (1 - floor) * share; };
  if (kind == Kind::constant) return 1;
  if (kind == Kind::warmup_stable_decay) return above_floor(warmup_stable_decay(*this, step, warmup, total));
  // In transformers, this schedule runs a step ahead of the other schedules.
  const double at = kind == Kind::cosine_warmup_with_min_lr ? step + 1 : step;
  if (step < warmup)
    return first_factor ? *first_factor + (1 - *first_factor) * step / std::max(1.0, warmup - 1) : at / warmup;
  const double progress = (at - warmup) / std::max(1.0, total - warmup);
  switch (kind) {
    case Kind::linear:
    case Kind::polynomial: return above_floor(std::pow(std::max(0.0, 1 - progress), power));
    case Kind::cosine_with_restarts: return progress < 1 ? falling_cosine(std::fmod(cycles * progress, 1) / 2) : 0;
    case Kind::constant_with_warmup: return 1;
    case Kind::inverse_sqrt: return 1 / std::sqrt((step + timescale - warmup) / timescale);
    default: return above_floor(falling_cosine(cycles * progress));
  }
}

double LearningRateSchedule::rate(int64_t update) const {
  if (trainer)
    return peak * trainer->factor(static_cast<double>(update - 1), static_cast<double>(warmup_steps),
                                  static_cast<double>(total_steps));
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
