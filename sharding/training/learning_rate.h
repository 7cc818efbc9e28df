// The learning rate schedules of DeepSpeed and of the Hugging Face Trainer, step for step.
#pragma once

#include <array>
#include <cstdint>
#include <optional>

namespace shardwise {

// As lr_scheduler_type has them, in the order of TrainerSchedule::Kind.
inline constexpr std::array trainer_schedule_names{"linear",
                                                   "cosine",
                                                   "cosine_with_restarts",
                                                   "polynomial",
                                                   "constant",
                                                   "constant_with_warmup",
                                                   "inverse_sqrt",
                                                   "cosine_with_min_lr",
                                                   "cosine_warmup_with_min_lr",
                                                   "warmup_stable_decay"};

// lr_scheduler_type with its lr_scheduler_kwargs.
struct TrainerSchedule {
  enum class Kind : uint8_t {
    linear,
    cosine,
    cosine_with_restarts,
    polynomial,
    constant,
    constant_with_warmup,
    inverse_sqrt,
    cosine_with_min_lr,
    cosine_warmup_with_min_lr,
    warmup_stable_decay
  };
  enum class Ramp : uint8_t { linear, cosine, square_root };

  // The share of the peak at a step that counts from 0.
  double factor(double step, double warmup, double total) const;

  Kind kind = Kind::linear;
  double floor = 0;  // the lowest share of the peak
  double cycles = 0.5;
  double power = 1;
  double timescale = 1;
  std::optional<double> first_factor{};  // of cosine_warmup_with_min_lr
  // The rest are of warmup_stable_decay.
  double decay_steps = 0;
  std::optional<double> stable_steps{};
  Ramp rise = Ramp::linear;
  Ramp fall = Ramp::cosine;
};

struct LearningRateSchedule {
  // After the warm-up: stay at the peak, decay linearly to `start`, or decay along a cosine to `end`.
  enum class Shape : uint8_t { constant, warmup, warmup_decay, warmup_cosine };

  Shape shape = Shape::constant;
  double peak = 1e-3;
  double start = 0;
  double end = 0;
  int64_t warmup_steps = 0;
  int64_t total_steps = 0;
  bool linear_warmup = false;                // else logarithmic
  std::optional<TrainerSchedule> trainer{};  // in place of the shape

  // The learning rate of an update. Updates count from 1, and a skipped step does not count.
  double rate(int64_t update) const;
};

}  // namespace shardwise
