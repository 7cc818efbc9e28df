#include "launch/spec/training_config.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

namespace shardwise {
namespace {

// Returns the learning rate.
double read_optimizer(Config& config, AdamSettings& adam) {
  const std::string params = "optimizer.params.";
  const bool always_decoupled = config.get<std::string>("optimizer.type") == "AdamW";
  adam.decoupled = always_decoupled || config.get<bool>(params + "adam_w_mode");
  const std::string decay = params + "weight_decay";
  const bool torch_default = config.get<bool>(params + "torch_adam") && adam.decoupled && !config.is_auto(decay);
  adam.weight_decay = torch_default ? config.get(decay, 0.01) : config.get<double>(decay);
  const auto betas = config.get<std::array<double, 2>>(params + "betas");
  adam.beta1 = betas[0];
  adam.beta2 = betas[1];
  adam.epsilon = config.get<double>(params + "eps");
  adam.bias_correction = config.get<bool>(params + "bias_correction");
  // The Hugging Face Trainer fills in "auto" and a missing optimizer, and its default is not DeepSpeed's.
  const bool trainers_default = !config.has_section("optimizer") || config.is_auto(params + "lr");
  return trainers_default ? config.get(params + "lr", 5e-5) : config.get<double>(params + "lr");
}

LearningRateSchedule read_schedule(Config& config, double learning_rate, std::optional<int64_t> steps) {
  using Shape = LearningRateSchedule::Shape;
  LearningRateSchedule schedule{.peak = learning_rate};
  if (!config.has_section("scheduler")) return schedule;
  const auto type = config.find<std::string>("scheduler.type");
  if (!type) config.reject("scheduler.type", "a scheduler needs one: WarmupLR, WarmupDecayLR or WarmupCosineLR.");

  const std::string params = "scheduler.params.";
  const std::string warmup = params + "warmup_num_steps";
  schedule.warmup_steps = config.is_auto(warmup) ? config.get<int64_t>(warmup, 0) : config.get<int64_t>(warmup);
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

LossScaling read_loss_scaling(Config& config) {
  const auto fixed = config.get<double>("fp16.loss_scale");
  if (fixed > 0) return {.initial = fixed};
  return {.initial = std::exp2(config.get<int>("fp16.initial_scale_power")),
          .dynamic = true,
          .window = config.get<int64_t>("fp16.loss_scale_window"),
          .hysteresis = config.get<int64_t>("fp16.hysteresis"),
          .consecutive_hysteresis = config.get<bool>("fp16.consecutive_hysteresis"),
          .minimum = config.get<double>("fp16.min_loss_scale")};
}

std::optional<int64_t> read_sample_count(Config& config, const Dataset* set, int64_t batch_size,
                                         const TrainingState& start) {
  if (const auto steps = config.find<int64_t>("max_steps")) {
    if (*steps > INT64_MAX / batch_size) config.reject("max_steps", "the samples of so many steps cannot be counted.");
    return start.samples + std::max<int64_t>(0, *steps - start.step) * batch_size;
  }
  const auto epochs = config.get<double>("num_train_epochs");
  if (set == nullptr) return std::nullopt;
  // 0.1 epochs of 30 samples are 3, although 0.1 * 30 is slightly more in floating point.
  return std::max(start.samples,
                  static_cast<int64_t>(std::ceil(epochs * static_cast<double>(set->count()) * (1 - 1e-15))));
}

}  // namespace

TrainingSpec read_training(Config& config, const Data& data, DType type, int64_t batch_size,
                           const TrainingState& start) {
  TrainingSpec spec{.samples = read_sample_count(config, data.train.get(), batch_size, start)};
  if (spec.samples) spec.steps = start.step + divide_up(*spec.samples - start.samples, batch_size);
  TrainingSettings& settings = spec.settings;
  settings.schedule = read_schedule(config, read_optimizer(config, settings.adam), spec.steps);
  if (type == DType::fp16) settings.loss_scaling = read_loss_scaling(config);
  settings.clip_norm = config.get<double>("gradient_clipping");
  settings.seed = config.get<uint64_t>("seed");
  settings.max_skipped_steps = config.get<int64_t>("max_skipped_steps");
  settings.traced_step = config.find<int64_t>("trace_step").value_or(0);
  if (spec.steps && settings.traced_step > *spec.steps)
    config.reject("trace_step", fmt::format("the run ends at step {}.", *spec.steps));
  if (data.has_eval) {
    settings.eval_steps = config.find<int64_t>("eval_steps").value_or(0);
    settings.eval_on_start = config.get<bool>("eval_on_start");
  }
  return spec;
}

}  // namespace shardwise
