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

// Saves when it is time on any rank, sees background saves through, and knows whether any rank has been asked to stop.
class SaveScheduler {
 public:
  SaveScheduler(Engine& engine, const SavePolicy& policy)
      : engine_(engine), policy_(policy), saved_step_(policy.start.step) {}

  bool stopping() const { return need_ == Need::stop; }

  // What this rank needs by the clock and by signals. It travels with the next step's totals.
  RequestSource request() const {
    if (!policy_.save) return {};
    return [stop_requested = policy_.stop_requested, every = policy_.save_minutes, saved_at = saved_at_,
            pending = pending_] {
      const std::chrono::duration<double, std::ratio<60>> minutes = Clock::now() - saved_at;
      Need need = pending && pending->is_busy() ? Need::time : Need::nothing;
      if (every > 0 && minutes.count() >= every) need = Need::save;
      return static_cast<uint8_t>(stop_requested() ? Need::stop : need);
    };
  }

  // After a step or a wave that carried request(). True on every rank if there is something to save.
  bool is_due(const TrainingState& state, bool last = false, bool ends_epoch = false) {
    if (!policy_.save) return false;
    need_ = static_cast<Need>(engine_.request());
    const int64_t every = policy_.save_steps;
    const bool by_step = last ? every > 0 || policy_.save_minutes > 0 : every > 0 && state.step % every == 0;
    return state.step != saved_step_ && (need_ >= Need::save || by_step || (policy_.by_epoch && (ends_epoch || last)));
  }

  void save_if_worth_keeping(const TrainingState& state, const Outcome& evaluation) {
    if (policy_.is_worth_keeping(state.step, evaluation) && policy_.save) save(state);
  }

  // After is_due(). Whether every rank has finished its part of a background save's phase.
  bool can_advance() const { return pending_ && need_ == Need::nothing; }

  void advance() {
    engine_.finish();
    const std::shared_ptr<PendingSave> pending = std::exchange(pending_, nullptr);  // a failure ends it too
    if (!pending->advance()) pending_ = pending;
  }
  void complete() {
    while (pending_) advance();
  }

  // Unless this step has been saved.
  void save(const TrainingState& state) {
    if (state.step == saved_step_) return;
    complete();
    pending_ = policy_.save(state);
    if (stopping() || !engine_.job().strategy.save_in_background) complete();
    saved_step_ = state.step;
    saved_at_ = Clock::now();
  }

 private:
  // Of the ranks' needs, the last in this list wins. `time` is for a background save that is still being written.
  enum class Need : uint8_t { nothing, time, save, stop };

  Engine& engine_;
  const SavePolicy& policy_;
  int64_t saved_step_;
  Clock::time_point saved_at_ = Clock::now();
  Need need_ = Need::nothing;
  std::shared_ptr<PendingSave> pending_;
};

// A request to stop cuts it short, and the run makes it again when it goes on.
void evaluate(Engine& engine, const Samples& held_out, const TrainingSettings& settings, const TrainingState& state,
              const Observer& observer, SaveScheduler& scheduler, bool is_last) {
  struct CutShort {};
  try {
    const auto on_progress = [&](int64_t done, int64_t samples) {
      if (observer.while_evaluating) observer.while_evaluating(done, samples);
      if (done == samples) return;
      scheduler.is_due(state);
      if (scheduler.can_advance()) scheduler.advance();
      if (scheduler.stopping()) throw CutShort{};
    };
    const Outcome outcome = engine.evaluate(held_out, on_progress, {}, scheduler.request(), settings.eval_ends);
    if (is_last && outcome.targets > 0 && !std::isfinite(outcome.loss)) {
      throw SharedError(
          fmt::format(
              "the evaluation loss after the last step is {}, so the run has diverged. Lower the learning rate.",
              outcome.loss),
          /*bad_input=*/false);
    }
    observer.on_evaluation(state.step, outcome);
    scheduler.save_if_worth_keeping(state, outcome);
  } catch (const CutShort&) {
    if (scheduler.is_due(state)) scheduler.save(state);
  }
}

TrainingTotals take_steps(Engine& engine, const Samples& run, const Samples* held_out, const TrainingSettings& settings,
                          const Observer& observer, const SavePolicy& policy, SaveScheduler& scheduler) {
  const int64_t batch_size = engine.job().batch_size();
  TrainingTotals totals{.reached = policy.start};
  TrainingState& state = totals.reached;
  OverflowWatch watch(settings, state);
  const auto ends_epoch = [&] {
    const int64_t epoch = settings.epoch_samples;
    return epoch > 0 && state.samples >= epoch && state.samples % epoch < batch_size;
  };
  const auto evaluates = [&] {
    const bool by_step =
        state.step == 0 ? settings.eval_on_start : settings.eval_steps > 0 && state.step % settings.eval_steps == 0;
    return held_out != nullptr && (by_step || (settings.eval_by_epoch && ends_epoch()) || state.samples >= run.count());
  };
  if (evaluates() && !policy.start_is_evaluated)
    evaluate(engine, *held_out, settings, state, observer, scheduler, state.samples >= run.count());

  double all_seconds = 0;
  int64_t all_tokens = 0;
  // A step's outcome comes before its update has finished, so each step is timed from the outcome before it.
  auto since = Clock::now();
  while (state.samples < run.count() && !scheduler.stopping()) {
    const Update update{.adam = adam_step(settings, state.updates + 1),
                        .clip_norm = settings.clip_norm,
                        .loss_scale = watch.loss_scale(),
                        .seed = settings.seed,
                        .timed = state.step + 1 == settings.traced_step,
                        .request = scheduler.request(),
                        .step = state.step + 1};
    const int64_t left = run.count() - state.samples;
    const Batch batch{run, state.samples, std::min(batch_size, left),
                      std::clamp<int64_t>(left - batch_size, 0, batch_size)};
    const Outcome outcome = engine.train(batch, update);
    const auto now = Clock::now();
    const double seconds = std::chrono::duration<double>(now - std::exchange(since, now)).count();
    ++state.step;
    state.samples += batch.count;
    state.tokens += outcome.tokens;
    state.updates += outcome.skipped ? 0 : 1;
    totals.traffic = outcome.traffic;
    all_seconds += seconds;
    all_tokens += outcome.tokens;
    observer.on_step(
        {state.step, outcome, update.adam.rate, update.loss_scale, seconds, state.samples, state.tokens,
         static_cast<double>(state.samples) / static_cast<double>(std::max<int64_t>(1, settings.epoch_samples))});
    watch.observe(state.step, outcome);
    if (state.samples == run.count()) watch.check_last_step(state.step, state.updates, outcome);
    watch.note_in(state);
    if (update.timed) observer.on_timeline(engine.unrolled_step(), engine.timeline());

    const bool saves = scheduler.is_due(state, /*last=*/state.samples == run.count(), ends_epoch());
    if (!saves && !evaluates() && !scheduler.can_advance()) continue;
    engine.finish();
    const auto paused = Clock::now();
    const auto evaluate_if_due = [&] {
      if (evaluates() && !scheduler.stopping())
        evaluate(engine, *held_out, settings, state, observer, scheduler, state.samples >= run.count());
    };
    if (scheduler.can_advance()) scheduler.advance();
    auto saving = Clock::now() - paused;
    if (policy.evaluates_first) evaluate_if_due();
    const auto before_save = Clock::now();
    if (saves) scheduler.save(state);  // usually first, since an evaluation may be long
    saving += Clock::now() - before_save;
    if (state.samples < run.count()) totals.save_seconds += std::chrono::duration<double>(saving).count();
    if (!policy.evaluates_first) evaluate_if_due();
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

}  // namespace

TrainingTotals train(Engine& engine, const Samples& run, const Samples* held_out, const TrainingSettings& settings,
                     const Observer& observer, const SavePolicy& policy) {
  SaveScheduler scheduler(engine, policy);
  try {
    const TrainingTotals totals = take_steps(engine, run, held_out, settings, observer, policy, scheduler);
    scheduler.complete();
    return totals;
  } catch (const SharedError&) {
    scheduler.complete();  // a run that has diverged still keeps what it was saving
    throw;
  }
}

}  // namespace shardwise
