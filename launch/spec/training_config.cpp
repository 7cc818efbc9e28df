#include "launch/spec/training_config.h"

#include <fmt/format.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "launch/spec/output_config.h"
#include "launch/spec/schedule_config.h"
#include "runtime/io/text.h"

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

// Which loss says that a checkpoint is the best: that of one of several sets, or that of all.
std::optional<size_t> read_deciding_set(Config& config, const std::vector<std::string>& names) {
  constexpr const char* key = "metric_for_best_model";
  const auto metric = config.get<std::string>(key);
  std::vector<std::string> metrics{"eval_loss"};
  for (const std::string& name : names) metrics.push_back(loss_name(name));
  const auto found = std::ranges::find(metrics, metric.starts_with("eval_") ? metric : "eval_" + metric);
  if (found == metrics.end()) config.reject(key, fmt::format("this run has only {}.", listed(metrics, "and")));
  return found == metrics.begin() ? std::nullopt : std::optional<size_t>(found - metrics.begin() - 1);
}

void read_evaluation(Config& config, const Data& data, TrainingSpec& spec) {
  TrainingSettings& settings = spec.settings;
  const std::string strategy = config.find<std::string>("eval_strategy").value_or("");
  const bool loads_best = config.find<bool>("load_best_model_at_end").value_or(false);
  const bool needs_best = loads_best || config.peek<std::string>("save_strategy") == "best";
  spec.evaluates = data.has_eval && strategy != "no";
  if (!spec.evaluates && needs_best) {
    config.reject(
        loads_best ? "load_best_model_at_end" : "save_strategy",
        "the run has no evaluation to say which is best. It needs data.eval, and an eval_strategy other than no.");
  }
  if (!data.has_eval && !strategy.empty() && strategy != "no")
    config.reject("eval_strategy", "there is nothing to evaluate on. Set data.eval or data.eval_fraction.");
  if (!spec.evaluates) return;
  settings.eval_ends = data.eval_ends;
  settings.eval_by_epoch = strategy == "epoch";
  if (!settings.eval_by_epoch) {
    const bool as_logged = strategy == "steps" && !config.peek<Json>("eval_steps");
    settings.eval_steps = read_interval(config, as_logged ? "logging_steps" : "eval_steps", spec.steps);
  }
  settings.eval_on_start = config.get<bool>("eval_on_start");
  if (needs_best) spec.best = {read_deciding_set(config, data.eval_names), loads_best};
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
  if (data.train) settings.epoch_samples = data.train->count();
  read_evaluation(config, data, spec);
  return spec;
}

}  // namespace shardwise
