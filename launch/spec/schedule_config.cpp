#include "launch/spec/schedule_config.h"

#include <algorithm>
#include <cmath>

namespace shardwise {
namespace {

// Below 1 it is a share of the run.
int64_t warmup_steps_of(double stated, std::optional<int64_t> steps) {
  return static_cast<int64_t>(stated < 1 ? std::ceil(stated * static_cast<double>(steps.value_or(0))) : stated);
}

LearningRateSchedule read_deepspeed_schedule(const Settings& settings, std::optional<int64_t> steps) {
  using Shape = LearningRateSchedule::Shape;
  const DeepSpeedScheduleSettings& stated = settings.deepspeed_schedule;
  const double peak = *settings.optimizer.lr;
  LearningRateSchedule schedule{
      .peak = peak, .warmup_steps = *stated.warmup_num_steps, .linear_warmup = *stated.warmup_type == "linear"};
  if (const Setting<double>& trainers = settings.trainer_schedule.warmup_steps; trainers.is_stated()) {
    schedule.warmup_steps = warmup_steps_of(*trainers, steps);
    if (steps && stated.warmup_num_steps.stated_or(schedule.warmup_steps) != schedule.warmup_steps)
      trainers.entry().reject_beside(stated.warmup_num_steps.entry());
  }
  if (*stated.type == "WarmupCosineLR") {
    schedule.shape = Shape::warmup_cosine;
    schedule.start = peak * *stated.warmup_min_ratio;
    schedule.end = peak * *stated.cos_min_ratio;
  } else {
    schedule.shape = *stated.type == "WarmupLR" ? Shape::warmup : Shape::warmup_decay;
    schedule.start = schedule.end = *stated.warmup_min_lr;
  }
  if (schedule.shape != Shape::warmup) schedule.total_steps = stated.total_num_steps.value_or(steps.value_or(0));
  return schedule;
}

double read_least_rate(const TrainerScheduleSettings& stated, double peak) {
  if (stated.min_lr.has_value() == stated.min_lr_rate.has_value())
    stated.type.reject("that needs exactly one of min_lr and min_lr_rate in lr_scheduler_kwargs.");
  return stated.min_lr.has_value() && peak > 0 ? *stated.min_lr / peak : stated.min_lr_rate.value_or(0);
}

void read_warmup_stable_decay(const TrainerScheduleSettings& stated, TrainerSchedule& schedule) {
  const auto ramp = [](const std::string& name) {
    using Ramp = TrainerSchedule::Ramp;
    return name == "linear" ? Ramp::linear : (name == "cosine" ? Ramp::cosine : Ramp::square_root);
  };
  if (!stated.num_decay_steps.has_value()) stated.type.reject("that needs num_decay_steps in lr_scheduler_kwargs.");
  schedule.decay_steps = *stated.num_decay_steps;
  schedule.stable_steps = stated.num_stable_steps.find();
  schedule.floor = *stated.min_lr_ratio;
  schedule.rise = ramp(*stated.warmup_type);
  schedule.fall = ramp(*stated.decay_type);
}

TrainerSchedule read_trainer_schedule(const TrainerScheduleSettings& stated, double peak, int64_t warmup) {
  using Kind = TrainerSchedule::Kind;
  const std::string& type = *stated.type;
  TrainerSchedule schedule{
      .kind = static_cast<Kind>(std::ranges::find(trainer_schedule_names, type) - trainer_schedule_names.begin()),
      .cycles = stated.num_cycles.value_or(0),
      .power = stated.power.value_or(1),
      .timescale = stated.timescale.value_or(warmup > 0 ? static_cast<double>(warmup) : 10'000),
      .first_factor = stated.warmup_lr_rate.find()};
  if (type.ends_with("min_lr")) schedule.floor = read_least_rate(stated, peak);
  if (schedule.kind == Kind::warmup_stable_decay) read_warmup_stable_decay(stated, schedule);
  if (schedule.kind == Kind::polynomial) {
    if (*stated.lr_end >= peak) stated.lr_end.reject("it must lie below the learning rate.");
    schedule.floor = *stated.lr_end / peak;
  }
  return schedule;
}

}  // namespace

LearningRateSchedule read_schedule(const Settings& settings, std::optional<int64_t> steps) {
  if (settings.deepspeed_schedule.type.has_value()) return read_deepspeed_schedule(settings, steps);
  const TrainerScheduleSettings& stated = settings.trainer_schedule;
  LearningRateSchedule schedule{.peak = *settings.optimizer.lr,
                                .warmup_steps = warmup_steps_of(stated.warmup_steps.value_or(0), steps),
                                .total_steps = steps.value_or(0)};
  if (stated.type.has_value()) schedule.trainer = read_trainer_schedule(stated, schedule.peak, schedule.warmup_steps);
  return schedule;
}

}  // namespace shardwise
