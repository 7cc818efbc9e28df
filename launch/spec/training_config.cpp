#include "launch/spec/training_config.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

namespace shardwise {
namespace {

// Returns the learning rate.
double read_optimizer(Config& config, AdamSettings& adam) {
  // The Hugging Face Trainer fills in "auto" and a missing optimizer; DeepSpeed, a key left out.
  const bool trainers_rate = !config.has_section("optimizer") || config.is_auto("optimizer.params.lr");
  const bool always_decoupled = config.get<std::string>("optimizer.type", "AdamW") == "AdamW";
  adam.decoupled = always_decoupled || config.get("optimizer.params.adam_w_mode", true);
  const bool torch_default = config.get("optimizer.params.torch_adam", false) && adam.decoupled &&
                             !config.is_auto("optimizer.params.weight_decay");
  adam.weight_decay = config.get("optimizer.params.weight_decay", torch_default ? 0.01 : 0.0);
  const auto betas = config.get("optimizer.params.betas", std::array{adam.beta1, adam.beta2});
  adam.beta1 = betas[0];
  adam.beta2 = betas[1];
  adam.epsilon = config.get("optimizer.params.eps", adam.epsilon);
  adam.bias_correction = config.get("optimizer.params.bias_correction", true);
  return config.get("optimizer.params.lr", trainers_rate ? 5e-5 : 1e-3);
}

LearningRateSchedule read_schedule(Config& config, double rate, std::optional<int64_t> steps) {
  using Shape = LearningRateSchedule::Shape;
  LearningRateSchedule schedule{.peak = rate};
  if (!config.has_section("scheduler")) return schedule;
  const auto type = config.find<std::string>("scheduler.type");
  if (!type) config.reject("scheduler.type", "a scheduler needs one: WarmupLR, WarmupDecayLR or WarmupCosineLR.");

  const std::string params = "scheduler.params.";
  schedule.warmup_steps =
      config.get<int64_t>(params + "warmup_num_steps", config.is_auto(params + "warmup_num_steps") ? 0 : 1000);
  schedule.linear_warmup = config.get<std::string>(params + "warmup_type", "log") == "linear";
  if (type == "WarmupCosineLR") {
    schedule.shape = Shape::warmup_cosine;
    schedule.start = rate * config.get(params + "warmup_min_ratio", 0.0);
    schedule.end = rate * config.get(params + "cos_min_ratio", 1e-4);
  } else {
    schedule.shape = type == "WarmupLR" ? Shape::warmup : Shape::warmup_decay;
    schedule.start = schedule.end = config.get(params + "warmup_min_lr", 0.0);
    schedule.peak = config.get(params + "warmup_max_lr", rate);
  }
  if (schedule.shape != Shape::warmup) {
    const std::string key = params + "total_num_steps";
    schedule.total_steps = steps ? config.get(key, *steps) : config.find<int64_t>(key).value_or(0);
  }
  return schedule;
}

LossScaling read_loss_scaling(Config& config) {
  const double fixed = config.get("fp16.loss_scale", 0.0);
  if (fixed > 0) return {.initial = fixed};
  return {.initial = std::exp2(config.get("fp16.initial_scale_power", 16)),
          .dynamic = true,
          .window = config.get<int64_t>("fp16.loss_scale_window", 1000),
          .hysteresis = config.get<int64_t>("fp16.hysteresis", 2),
          .consecutive_hysteresis = config.get("fp16.consecutive_hysteresis", false),
          .minimum = config.get("fp16.min_loss_scale", 1.0)};
}

}  // namespace

std::optional<int64_t> read_run_length(Config& config, int64_t batch_size, std::optional<int64_t> set_size,
                                       const TrainingState& start) {
  if (const auto steps = config.find<int64_t>("max_steps")) {
    if (*steps > INT64_MAX / batch_size) config.reject("max_steps", "the samples of so many steps cannot be counted.");
    return start.samples + std::max<int64_t>(0, *steps - start.step) * batch_size;
  }
  const double epochs = config.get("num_train_epochs", 1.0);
  if (!set_size) return std::nullopt;
  // 0.1 epochs of 30 samples are 3, although the product is a hair more.
  return std::max(start.samples,
                  static_cast<int64_t>(std::ceil(epochs * static_cast<double>(*set_size) * (1 - 1e-15))));
}

TrainingSettings read_training(Config& config, DType type, std::optional<int64_t> steps, bool evaluates) {
  TrainingSettings training;
  training.schedule = read_schedule(config, read_optimizer(config, training.adam), steps);
  if (type == DType::fp16) training.loss_scaling = read_loss_scaling(config);
  training.clip_norm = config.get("gradient_clipping", training.clip_norm);
  training.seed = config.get("seed", training.seed);
  training.max_skipped_steps = config.get("max_skipped_steps", training.max_skipped_steps);
  training.traced_step = config.find<int64_t>("trace_step").value_or(0);
  if (steps && training.traced_step > *steps)
    config.reject("trace_step", fmt::format("the run ends at step {}.", *steps));
  if (evaluates) {
    training.eval_steps = config.find<int64_t>("eval_steps").value_or(0);
    training.eval_on_start = config.get("eval_on_start", false);
  }
  return training;
}

}  // namespace shardwise
