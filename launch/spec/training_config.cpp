#include "launch/spec/training_config.h"

#include <fmt/format.h>

#include <algorithm>
#include <cmath>

#include "launch/output/metrics.h"
#include "launch/spec/output_config.h"
#include "launch/spec/schedule_config.h"
#include "runtime/io/text.h"

namespace shardwise {
namespace {

LossScaling read_loss_scaling(const PrecisionSettings& precision) {
  if (*precision.loss_scale > 0) return {.initial = *precision.loss_scale};
  return {.initial = std::exp2(static_cast<double>(*precision.initial_scale_power)),
          .dynamic = true,
          .window = *precision.loss_scale_window,
          .hysteresis = *precision.hysteresis,
          .consecutive_hysteresis = *precision.consecutive_hysteresis,
          .minimum = *precision.min_loss_scale};
}

// The samples from the run's beginning to its end. There may be fewer than it has had at its `start`.
std::optional<int64_t> read_sample_count(const Settings& settings, const Dataset* set, int64_t batch_size,
                                         const TrainingState& start) {
  if (const std::optional<int64_t> steps = settings.max_steps.find()) {
    if (*steps > INT64_MAX / batch_size) settings.max_steps.reject("the samples of so many steps cannot be counted.");
    return start.samples + (*steps - start.step) * batch_size;
  }
  if (set == nullptr) return std::nullopt;
  // 0.1 epochs of 30 samples are 3, although 0.1 * 30 is slightly more in floating point.
  return static_cast<int64_t>(std::ceil(*settings.num_train_epochs * static_cast<double>(set->count()) * (1 - 1e-15)));
}

BestOptions read_best(const EvaluationSettings& stated, const Model& model, const std::vector<std::string>& sets) {
  const Setting<std::string>& metric = stated.metric_for_best_model;
  const Outcome any{.part_losses = std::vector<double>(sets.size()), .terms = std::vector<double>(model.terms.size())};
  std::vector<std::string> names;
  for (const auto& [name, value] : evaluation_metrics(model, any, sets)) names.push_back(name);
  const std::string name = metric->starts_with("eval_") ? *metric : "eval_" + *metric;
  if (std::ranges::count(names, name) == 0) metric.reject(fmt::format("this run has only {}.", listed(names, "and")));
  const bool is_loss = name.ends_with("loss");
  if (is_loss && stated.greater_is_better.value_or(false))
    stated.greater_is_better.reject("the best checkpoint is that of the lowest loss.");
  return {name, stated.greater_is_better.value_or(!is_loss), *stated.load_best_model_at_end};
}

void read_evaluation(const Settings& settings, const Data& data, const Model& model, TrainingSpec& spec) {
  const EvaluationSettings& stated = settings.evaluation;
  const std::string strategy = stated.strategy.value_or("");
  const bool loads_best = *stated.load_best_model_at_end;
  const bool needs_best = loads_best || settings.saving.strategy.value_or("") == "best";
  spec.evaluates = data.has_eval && strategy != "no";
  if (!spec.evaluates && needs_best) {
    (loads_best ? stated.load_best_model_at_end.entry() : settings.saving.strategy.entry())
        .reject(
            "the run has no evaluation to say which is best. It needs data.eval, and an eval_strategy other than no.");
  }
  if (!data.has_eval && !strategy.empty() && strategy != "no")
    stated.strategy.reject("there is nothing to evaluate on. Set data.eval or data.eval_fraction.");
  if (!spec.evaluates) return;
  const bool as_logged = strategy == "steps" && !stated.steps.has_value();
  spec.settings.eval_ends = data.eval_ends;
  spec.settings.eval_by_epoch = strategy == "epoch";
  spec.settings.eval_steps = interval_of(as_logged ? settings.logging.steps : stated.steps, spec.steps);
  spec.settings.eval_on_start = *stated.on_start;
  if (needs_best) spec.best = read_best(stated, model, data.eval_names);
}

}  // namespace

TrainingSpec read_training(const Settings& settings, const Data& data, const Model& model, DType type,
                           int64_t batch_size, const TrainingState& start) {
  TrainingSpec spec;
  if (const std::optional<int64_t> asked = read_sample_count(settings, data.train.get(), batch_size, start)) {
    spec.starts_beyond_end = *asked < start.samples;
    spec.samples = std::max(*asked, start.samples);
    spec.steps = start.step + divide_up(*spec.samples - start.samples, batch_size);
  }
  spec.settings = {.schedule = read_schedule(settings, spec.steps),
                   .loss_scaling = type == DType::fp16 ? read_loss_scaling(settings.precision) : LossScaling{},
                   .clip_norm = *settings.optimizer.gradient_clipping,
                   .seed = static_cast<uint64_t>(*settings.seed),
                   .traced_step = settings.logging.trace_step.value_or(0),
                   .max_skipped_steps = *settings.optimizer.max_skipped_steps,
                   .epoch_samples = data.train ? data.train->count() : 0};
  if (spec.steps && spec.settings.traced_step > *spec.steps)
    settings.logging.trace_step.reject(fmt::format("the run ends at step {}.", *spec.steps));
  read_evaluation(settings, data, model, spec);
  return spec;
}

void check_learning_rate_rises(const Settings& settings, const TrainingSpec& training) {
  const LearningRateSchedule& schedule = training.settings.schedule;
  if (!training.steps) return;
  // No schedule stays at 0 for longer than the first two updates, and then rises.
  for (int64_t update = 1; update <= std::min<int64_t>(*training.steps, 3); ++update) {
    if (schedule.rate(update) > 0) return;
  }
  if (schedule.peak == 0) settings.optimizer.lr.reject("then no weight would change. To measure a model, use `eval`.");
  const bool is_deepspeeds = settings.deepspeed_schedule.type.has_value();
  refuse(
      "{}: the run has only {}, and its schedule starts with a learning rate of 0, so no weight would change.\n"
      "Train for longer with num_train_epochs or max_steps, or keep the rate constant with --set "
      "lr_scheduler_type=constant.",
      (is_deepspeeds ? settings.deepspeed_schedule.type : settings.trainer_schedule.type).origin(),
      counted(*training.steps, "step"));
}

}  // namespace shardwise
