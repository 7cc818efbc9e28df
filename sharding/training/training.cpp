#include "sharding/training/training.h"

#include <algorithm>
#include <chrono>
#include <cmath>

#include "runtime/error.h"
#include "runtime/io/text.h"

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
  OverflowWatch(const TrainingSettings& settings, const TrainingState& start)
      : settings_(settings), scaler_(settings.loss_scaling, start.loss_scale), in_a_row_(start.skipped_in_a_row) {}

  double loss_scale() const { return scaler_.scale(); }

  void note_in(TrainingState& state) const {
    state.skipped_in_a_row = in_a_row_;
    state.loss_scale = scaler_.state();
  }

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

  // After the last step. A finite loss with a gradient that overflows now and then is no sign of divergence.
  void check_last_step(int64_t step, int64_t updates, const Outcome& outcome) const {
    if (updates == 0 && !settings_.loss_scaling.dynamic) return;  // check_end() says that better
    const bool loss_is_lost = outcome.targets > 0 && !std::isfinite(outcome.loss);
    if (in_a_row_ > 0 && (loss_is_lost || (in_a_row_ > 1 && !settings_.loss_scaling.dynamic)))
      give_up(step, fmt::format("in the last {}, so the run has diverged", counted(in_a_row_, "step")));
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
  int64_t in_a_row_;
};

// Saves when it is time on any rank, and knows whether any has been asked to stop.
class SaveScheduler {
 public:
  SaveScheduler(Engine& engine, const SavePolicy& policy)
      : engine_(engine), policy_(policy), saved_step_(policy.start.step) {}

  bool stopping() const { return need_ == Need::stop; }

  // What this rank needs by the clock and by signals. It travels with the next step's totals.
  RequestSource request() const {
    if (!policy_.save) return {};
    return [stop_requested = policy_.stop_requested, every = policy_.save_minutes, saved_at = saved_at_] {
      const std::chrono::duration<double, std::ratio<60>> minutes = Clock::now() - saved_at;
      const Need by_time = every > 0 && minutes.count() >= every ? Need::save : Need::nothing;
      return static_cast<uint8_t>(stop_requested() ? Need::stop : by_time);
    };
  }

  // After a step or a wave that carried request(). True on every rank if there is something to save.
  bool is_due(const TrainingState& state, bool last) {
    if (!policy_.save) return false;
    need_ = static_cast<Need>(engine_.request());
    const int64_t every = policy_.save_steps;
    const bool by_step = last ? every > 0 || policy_.save_minutes > 0 : every > 0 && state.step % every == 0;
    return state.step != saved_step_ && (need_ != Need::nothing || by_step);
  }

  void save(const TrainingState& state) {
    policy_.save(state);
    saved_step_ = state.step;
    saved_at_ = Clock::now();
  }

 private:
  enum class Need : uint8_t { nothing, save, stop };

  Engine& engine_;
  const SavePolicy& policy_;
  int64_t saved_step_;
  Clock::time_point saved_at_ = Clock::now();
  Need need_ = Need::nothing;
};

// A request to stop cuts it short, and the run makes it again when it goes on.
void evaluate(Engine& engine, const Samples& held_out, const TrainingState& state, const Observer& observer,
              SaveScheduler& scheduler, bool is_last) {
  struct CutShort {};
  try {
    const auto on_progress = [&](int64_t done, int64_t samples) {
      if (observer.while_evaluating) observer.while_evaluating(done, samples);
      if (done < samples) scheduler.is_due(state, /*last=*/false);
      if (scheduler.stopping()) throw CutShort{};
    };
    const Outcome outcome = engine.evaluate(held_out, on_progress, {}, scheduler.request());
    if (is_last && outcome.targets > 0 && !std::isfinite(outcome.loss)) {
      throw SharedError(
          fmt::format(
              "the evaluation loss after the last step is {}, so the run has diverged. Lower the learning rate.",
              outcome.loss),
          /*bad_input=*/false);
    }
    observer.on_evaluation(state.step, outcome.loss);
  } catch (const CutShort&) {
    if (scheduler.is_due(state, /*last=*/false)) scheduler.save(state);
  }
}

}  // namespace

TrainingTotals train(Engine& engine, const Samples& run, const Samples* held_out, const TrainingSettings& settings,
                     const Observer& observer, const SavePolicy& policy) {
  const int64_t batch_size = engine.job().batch_size();
  TrainingTotals totals{.reached = policy.start};
  TrainingState& state = totals.reached;
  OverflowWatch watch(settings, state);
  SaveScheduler scheduler(engine, policy);
  const auto evaluates = [&] {
    const bool by_step =
        state.step == 0 ? settings.eval_on_start : settings.eval_steps > 0 && state.step % settings.eval_steps == 0;
    return held_out != nullptr && (by_step || state.samples >= run.count());
  };
  if (evaluates() && !policy.start_is_evaluated)
    evaluate(engine, *held_out, state, observer, scheduler, state.samples >= run.count());

  double all_seconds = 0;
  int64_t all_tokens = 0;
  // A step's outcome comes before its update has finished, so each step is timed from the outcome before it.
  auto since = Clock::now();
  while (state.samples < run.count() && !scheduler.stopping()) {
    const Update update{
        adam_step(settings, state.updates + 1),           settings.clip_norm, watch.loss_scale(), settings.seed,
        /*timed=*/state.step + 1 == settings.traced_step, scheduler.request()};
    const int64_t left = run.count() - state.samples;
    const Batch batch{run, state.samples, std::min(batch_size, left),
                      std::clamp<int64_t>(left - batch_size, 0, batch_size)};
    const Outcome outcome = engine.train(batch, update);
    const auto now = Clock::now();
    const double seconds = std::chrono::duration<double>(now - std::exchange(since, now)).count();
    ++state.step;
    state.samples += batch.count;
    state.updates += outcome.skipped ? 0 : 1;
    totals.traffic = outcome.traffic;
    all_seconds += seconds;
    all_tokens += outcome.tokens;
    observer.on_step({state.step, outcome, update.adam.rate, update.loss_scale, seconds, state.samples});
    watch.observe(state.step, outcome);
    if (state.samples == run.count()) watch.check_last_step(state.step, state.updates, outcome);
    watch.note_in(state);
    if (update.timed) observer.on_timeline(engine.training_ops(), engine.timeline());

    const bool saves = scheduler.is_due(state, /*last=*/state.samples == run.count());
    if (!saves && !evaluates()) continue;
    engine.finish();
    const auto paused = Clock::now();
    if (saves) scheduler.save(state);  // first, since an evaluation may be long
    if (evaluates() && !scheduler.stopping())
      evaluate(engine, *held_out, state, observer, scheduler, state.samples >= run.count());
    since += Clock::now() - paused;
  }
  engine.finish();
  all_seconds += std::chrono::duration<double>(Clock::now() - since).count();
  totals.steps = state.step - policy.start.step;
  totals.updates = state.updates - policy.start.updates;
  totals.tokens_per_second = static_cast<double>(all_tokens) / all_seconds;
  totals.stopped = scheduler.stopping();
  if (!totals.stopped) watch.check_end(state.step, state.updates);
  return totals;
}

}  // namespace shardwise
