#include "launch/spec/training_config.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

namespace shardwise {
namespace {

// Returns the learning rate.
double read_optimizer(Settings& settings, AdamSettings& adam) {
  // The Hugging Face Trainer fills in "auto" and a missing optimizer; DeepSpeed, a key left out.
  const bool trainers_rate = !settings.has_section("optimizer") || settings.is_auto("optimizer.params.lr");
  const bool always_decoupled = settings.get<std::string>("optimizer.type", "AdamW") == "AdamW";
  adam.decoupled = always_decoupled || settings.get("optimizer.params.adam_w_mode", true);
  const bool torch_default = settings.get("optimizer.params.torch_adam", false) && adam.decoupled &&
                             !settings.is_auto("optimizer.params.weight_decay");
  adam.weight_decay = settings.get("optimizer.params.weight_decay", torch_default ? 0.01 : 0.0);
  const auto betas = settings.get("optimizer.params.betas", std::array{adam.beta1, adam.beta2});
  adam.beta1 = betas[0];
  adam.beta2 = betas[1];
  adam.epsilon = settings.get("optimizer.params.eps", adam.epsilon);
  adam.bias_correction = settings.get("optimizer.params.bias_correction", true);
  return settings.get("optimizer.params.lr", trainers_rate ? 5e-5 : 1e-3);
}

RateSchedule read_schedule(Settings& settings, double rate, std::optional<int64_t> steps) {
  using Shape = RateSchedule::Shape;
  RateSchedule schedule{.peak = rate};
  if (!settings.has_section("scheduler")) return schedule;
  const auto type = settings.find<std::string>("scheduler.type");
  if (!type) settings.reject("scheduler.type", "a scheduler needs one: WarmupLR, WarmupDecayLR or WarmupCosineLR.");

  const std::string params = "scheduler.params.";
  schedule.warmup_steps =
      settings.get<int64_t>(params + "warmup_num_steps", settings.is_auto(params + "warmup_num_steps") ? 0 : 1000);
  schedule.linear_warmup = settings.get<std::string>(params + "warmup_type", "log") == "linear";
  if (type == "WarmupCosineLR") {
    schedule.shape = Shape::warmup_cosine;
    schedule.start = rate * settings.get(params + "warmup_min_ratio", 0.0);
    schedule.end = rate * settings.get(params + "cos_min_ratio", 1e-4);
  } else {
    schedule.shape = type == "WarmupLR" ? Shape::warmup : Shape::warmup_decay;
    schedule.start = schedule.end = settings.get(params + "warmup_min_lr", 0.0);
    schedule.peak = settings.get(params + "warmup_max_lr", rate);
  }
  if (schedule.shape != Shape::warmup) {
    const std::string key = params + "total_num_steps";
    schedule.total_steps = steps ? settings.get(key, *steps) : settings.find<int64_t>(key).value_or(0);
  }
  return schedule;
}

LossScaling read_loss_scaling(Settings& settings) {
  const double fixed = settings.get("fp16.loss_scale", 0.0);
  if (fixed > 0) return {.initial = fixed};
  return {.initial = std::exp2(settings.get("fp16.initial_scale_power", 16)),
          .dynamic = true,
          .window = settings.get<int64_t>("fp16.loss_scale_window", 1000),
          .hysteresis = settings.get<int64_t>("fp16.hysteresis", 2),
          .consecutive_hysteresis = settings.get("fp16.consecutive_hysteresis", false),
          .minimum = settings.get("fp16.min_loss_scale", 1.0)};
}

}  // namespace

std::optional<int64_t> read_run_length(Settings& settings, int64_t batch_size, std::optional<int64_t> set_size,
                                       const TrainingState& start) {
  if (const auto steps = settings.find<int64_t>("max_steps")) {
    if (*steps > INT64_MAX / batch_size)
      settings.reject("max_steps", "the samples of so many steps cannot be counted.");
    return start.samples + std::max<int64_t>(0, *steps - start.step) * batch_size;
  }
  const double epochs = settings.get("num_train_epochs", 1.0);
  if (!set_size) return std::nullopt;
  // 0.1 epochs of 30 samples are 3, although the product is a hair more.
  return std::max(start.samples,
                  static_cast<int64_t>(std::ceil(epochs * static_cast<double>(*set_size) * (1 - 1e-15))));
}

TrainingSettings read_training(Settings& settings, DType type, std::optional<int64_t> steps, bool evaluates) {
  TrainingSettings training;
  training.schedule = read_schedule(settings, read_optimizer(settings, training.adam), steps);
  if (type == DType::fp16) training.loss_scaling = read_loss_scaling(settings);
  training.clip_norm = settings.get("gradient_clipping", training.clip_norm);
  training.seed = settings.get("seed", training.seed);
  training.max_skipped_steps = settings.get("max_skipped_steps", training.max_skipped_steps);
  training.traced_step = settings.find<int64_t>("trace_step").value_or(0);
  if (steps && training.traced_step > *steps)
    settings.reject("trace_step", fmt::format("the run ends at step {}.", *steps));
  if (evaluates) {
    training.eval_steps = settings.find<int64_t>("eval_steps").value_or(0);
    training.eval_on_start = settings.get("eval_on_start", false);
  }
  return training;
}

}  // namespace shardwise
