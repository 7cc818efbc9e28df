#include "sharding/training.h"

#include <algorithm>
#include <chrono>
#include <cmath>

#include "runtime/error.h"
#include "runtime/text.h"

namespace shardwise {
namespace {

using Clock = std::chrono::steady_clock;

AdamStep adam_step(const TrainingSettings& settings, int64_t update) {
  const AdamSettings& adam = settings.adam;
  const auto correction = [&](double beta) { return adam.bias_correction ? 1 - std::pow(beta, update) : 1; };
  return {.rate = settings.schedule.rate(update),
          .beta1 = adam.beta1,
          .beta2 = adam.beta2,
          .epsilon = adam.epsilon,
          .weight_decay = adam.weight_decay,
          .first_correction = correction(adam.beta1),
          .second_correction = correction(adam.beta2),
          .decoupled = adam.decoupled};
}

// Moves the loss scale, and ends a run that only skips.
class OverflowWatch {
 public:
  explicit OverflowWatch(const TrainingSettings& settings) : settings_(settings), scaler_(settings.loss_scaling) {}

  double loss_scale() const { return scaler_.scale(); }

  void observe(int64_t step, const Outcome& outcome) {
    if (outcome.targets == 0) return;  // says nothing of the scale
    if (!outcome.skipped) {
      in_a_row_ = 0;
      return scaler_.after_clean_step();
    }
    if (!scaler_.after_overflow()) {
      give_up(step, fmt::format("even at the smallest loss scale, {} (fp16.min_loss_scale)", loss_scale()));
    }
    if (++in_a_row_ >= settings_.max_skipped_steps) {
      give_up(step, fmt::format("for {} in a row (max_skipped_steps)", counted(in_a_row_, "step")));
    }
  }

  // A dynamic scale may rightly spend a short run on finding its level.
  void check_end(int64_t step, int64_t updates) const {
    if (updates == 0 && in_a_row_ > 0 && !settings_.loss_scaling.dynamic) give_up(step, "in any step");
  }

 private:
  [[noreturn]] static void give_up(int64_t step, const std::string& when) {
    throw SharedError(fmt::format("stopped at step {}: the gradient was not finite {}.\n"
                                  "Check the starting weights, lower the learning rate, or use bf16 or fp32.",
                                  step, when),
                      /*bad_input=*/false);
  }

  const TrainingSettings& settings_;
  LossScaler scaler_;
  int64_t in_a_row_ = 0;
};

}  // namespace

TrainingTotals train(Engine& engine, const Samples& run, const Samples* held_out, const TrainingSettings& settings,
                     const Observer& observer) {
  const int64_t batch_size = engine.job().batch_size();
  TrainingTotals totals{.steps = divide_up(run.count(), batch_size)};
  OverflowWatch watch(settings);
  double all_seconds = 0;
  int64_t all_tokens = 0;
  const auto evaluate = [&](int64_t step) {
    observer.on_evaluation(step, engine.evaluate(*held_out, observer.while_evaluating).loss);
  };
  if (held_out != nullptr && settings.eval_on_start) evaluate(0);

  // A step's outcome comes before its update has finished, so each step is timed from the outcome before it.
  auto since = Clock::now();
  for (int64_t step = 1; step <= totals.steps; ++step) {
    const int64_t first = (step - 1) * batch_size;
    const Update update{adam_step(settings, totals.updates + 1), settings.clip_norm, watch.loss_scale(), settings.seed};
    const bool evaluates =
        held_out != nullptr && (step == totals.steps || (settings.eval_steps > 0 && step % settings.eval_steps == 0));

    const Outcome outcome = engine.train({run, first, std::min(batch_size, run.count() - first)}, update);
    const auto now = Clock::now();
    const double seconds = std::chrono::duration<double>(now - std::exchange(since, now)).count();
    totals.traffic = outcome.traffic;
    totals.updates += outcome.skipped ? 0 : 1;
    all_seconds += seconds;
    all_tokens += outcome.tokens;
    observer.on_step({step, outcome, update.adam.rate, update.loss_scale, seconds});
    watch.observe(step, outcome);

    if (evaluates) {
      engine.finish();
      const auto paused = Clock::now();
      evaluate(step);
      since += Clock::now() - paused;
    }
  }
  engine.finish();
  all_seconds += std::chrono::duration<double>(Clock::now() - since).count();
  totals.tokens_per_second = static_cast<double>(all_tokens) / all_seconds;
  watch.check_end(totals.steps, totals.updates);
  return totals;
}

}  // namespace shardwise
