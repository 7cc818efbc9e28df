#include "launch/spec/schedule_config.h"

#include <algorithm>
#include <cmath>

namespace shardwise {
namespace {

// Below 1 it is a share of the run.
int64_t warmup_steps_of(double stated, std::optional<int64_t> steps) {
  return static_cast<int64_t>(stated < 1 ? std::ceil(stated * static_cast<double>(steps.value_or(0))) : stated);
}

LearningRateSchedule read_deepspeed_schedule(Config& config, double learning_rate, std::optional<int64_t> steps) {
  using Shape = LearningRateSchedule::Shape;
  LearningRateSchedule schedule{.peak = learning_rate};
  const auto type = config.find<std::string>("scheduler.type");
  if (!type) config.reject("scheduler.type", "a scheduler needs one: WarmupLR, WarmupDecayLR or WarmupCosineLR.");

  const std::string params = "scheduler.params.";
  const std::string warmup = params + "warmup_num_steps";
  if (const std::optional<double> trainers = config.peek<double>("warmup_steps")) {
    config.note_use("warmup_steps");
    schedule.warmup_steps = warmup_steps_of(*trainers, steps);
    if (steps && config.get(warmup, schedule.warmup_steps) != schedule.warmup_steps)
      config.reject_both("warmup_steps", warmup);
  } else {
    schedule.warmup_steps = config.is_auto(warmup) ? config.get<int64_t>(warmup, 0) : config.get<int64_t>(warmup);
  }
  schedule.linear_warmup = config.get<std::string>(params + "warmup_type") == "linear";
  if (type == "WarmupCosineLR") {
    schedule.shape = Shape::warmup_cosine;
    schedule.start = learning_rate * config.get<double>(params + "warmup_min_ratio");
    schedule.end = learning_rate * config.get<double>(params + "cos_min_ratio");
  } else {
    schedule.shape = type == "WarmupLR" ? Shape::warmup : Shape::warmup_decay;
    schedule.start = schedule.end = config.get<double>(params + "warmup_min_lr");
    schedule.peak = config.get(params + "warmup_max_lr", learning_rate);
  }
  if (schedule.shape != Shape::warmup) {
    const std::string key = params + "total_num_steps";
    schedule.total_steps = steps ? config.get(key, *steps) : config.find<int64_t>(key).value_or(0);
  }
  return schedule;
}

double read_least_rate(Config& config, double learning_rate) {
  const auto rate = config.find<double>("lr_scheduler_kwargs.min_lr");
  const auto share = config.find<double>("lr_scheduler_kwargs.min_lr_rate");
  if (rate.has_value() == share.has_value())
    config.reject("lr_scheduler_type", "that needs exactly one of min_lr and min_lr_rate in lr_scheduler_kwargs.");
  return rate && learning_rate > 0 ? *rate / learning_rate : share.value_or(0);
}

void read_warmup_stable_decay(Config& config, TrainerSchedule& schedule) {
  const std::string kwargs = "lr_scheduler_kwargs.";
  const auto ramp = [&](const char* key) {
    using Ramp = TrainerSchedule::Ramp;
    const auto name = config.get<std::string>(kwargs + key);
    return name == "linear" ? Ramp::linear : (name == "cosine" ? Ramp::cosine : Ramp::square_root);
  };
  const auto decay = config.find<double>(kwargs + "num_decay_steps");
  if (!decay) config.reject("lr_scheduler_type", "that needs num_decay_steps in lr_scheduler_kwargs.");
  schedule.decay_steps = *decay;
  schedule.stable_steps = config.find<double>(kwargs + "num_stable_steps");
  schedule.floor = config.get<double>(kwargs + "min_lr_ratio");
  schedule.rise = ramp("warmup_type");
  schedule.fall = ramp("decay_type");
}

TrainerSchedule read_trainer_schedule(Config& config, const std::string& type, double learning_rate, int64_t warmup) {
  using Kind = TrainerSchedule::Kind;
  const std::string kwargs = "lr_scheduler_kwargs.";
  TrainerSchedule schedule{
      static_cast<Kind>(std::ranges::find(trainer_schedule_names, type) - trainer_schedule_names.begin())};
  const Kind kind = schedule.kind;
  if (type.starts_with("cosine") || kind == Kind::warmup_stable_decay)
    schedule.cycles = config.get(kwargs + "num_cycles", kind == Kind::cosine_with_restarts ? 1 : 0.5);
  if (type.ends_with("min_lr")) schedule.floor = read_least_rate(config, learning_rate);
  if (kind == Kind::cosine_warmup_with_min_lr) schedule.first_factor = config.find<double>(kwargs + "warmup_lr_rate");
  if (kind == Kind::inverse_sqrt)
    schedule.timescale = config.find<double>(kwargs + "timescale").value_or(warmup > 0 ? warmup : 10'000);
  if (kind == Kind::warmup_stable_decay) read_warmup_stable_decay(config, schedule);
  if (kind == Kind::polynomial) {
    const auto last = config.get<double>(kwargs + "lr_end");
    if (last >= learning_rate) config.reject(kwargs + "lr_end", "it must lie below the learning rate.");
    schedule.floor = last / learning_rate;
    schedule.power = config.get<double>(kwargs + "power");
  }
  return schedule;
}

}  // namespace

LearningRateSchedule read_schedule(Config& config, double learning_rate, std::optional<int64_t> steps) {
  constexpr const char* type_key = "lr_scheduler_type";
  if (config.has_section("scheduler")) {
    // The Trainer itself passes over its schedule where its DeepSpeed file has one.
    if (config.peek<std::string>(type_key) && !config.peek<Json>("deepspeed"))
      config.reject_both(type_key, "scheduler.type");
    return read_deepspeed_schedule(config, learning_rate, steps);
  }
  LearningRateSchedule schedule{.peak = learning_rate, .total_steps = steps.value_or(0)};
  const auto is_set = [&](const char* key) { return config.peek<Json>(key).has_value(); };
  if (std::ranges::none_of(std::array{type_key, "learning_rate", "warmup_steps"}, is_set)) return schedule;
  const auto type = config.get<std::string>(type_key, "linear");
  if (type != "constant") schedule.warmup_steps = warmup_steps_of(config.get<double>("warmup_steps"), steps);
  schedule.trainer = read_trainer_schedule(config, type, learning_rate, schedule.warmup_steps);
  return schedule;
}

}  // namespace shardwise
