#include "sharding/training/training.h"

#include <algorithm>
#include <chrono>
#include <cmath>

#include "runtime/error.h"
#include "sharding/training/overflow_watch.h"

namespace shardwise {
namespace {

using Clock = std::chrono::steady_clock;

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
  // If the ranks ask for different things, the later entry of this list wins. `time` is for a background save that is
  // still being written.
  enum class Need : uint8_t { nothing, time, save, stop };

  Engine& engine_;
  const SavePolicy& policy_;
  int64_t saved_step_;
  Clock::time_point saved_at_ = Clock::now();
  Need need_ = Need::nothing;
  std::shared_ptr<PendingSave> pending_;
};

double seconds_since(Clock::time_point start) { return std::chrono::duration<double>(Clock::now() - start).count(); }

class TrainingLoop {
 public:
  TrainingLoop(Engine& engine, const Samples& run, const Samples* held_out, const TrainingSettings& settings,
               const LoopHooks& hooks, const SavePolicy& policy, SaveScheduler& scheduler)
      : engine_(engine),
        run_(run),
        held_out_(held_out),
        settings_(settings),
        hooks_(hooks),
        policy_(policy),
        scheduler_(scheduler) {}

  TrainingTotals run() {
    if (evaluation_is_due() && !policy_.start_is_evaluated) evaluate();
    step_start_ = Clock::now();
    while (!is_at_end() && !scheduler_.stopping()) {
      take_step();
      save_and_evaluate();
    }
    engine_.finish_together();
    totals_.steps = state_.step - policy_.start.step;
    totals_.updates = state_.updates - policy_.start.updates;
    totals_.tokens_per_second =
        static_cast<double>(state_.tokens - policy_.start.tokens) / (training_seconds_ + seconds_since(step_start_));
    totals_.reached = state_;
    totals_.stopped = scheduler_.stopping();
    if (!totals_.stopped) watch_.check_end(state_.step, state_.updates);
    return totals_;
  }

 private:
  bool is_at_end() const { return state_.samples >= run_.count(); }

  bool ends_epoch() const {
    const int64_t epoch = settings_.epoch_samples;
    return epoch > 0 && state_.samples >= epoch && state_.samples % epoch < engine_.job().batch_size();
  }

  bool evaluation_is_due() const {
    const int64_t every = settings_.eval_steps;
    const bool by_step = state_.step == 0 ? settings_.eval_on_start : every > 0 && state_.step % every == 0;
    return held_out_ != nullptr && (by_step || (settings_.eval_by_epoch && ends_epoch()) || is_at_end());
  }

  void take_step() {
    Update update = next_update(settings_, state_, watch_.loss_scale());
    update.timed = update.step == settings_.traced_step;
    update.request = scheduler_.request();
    const int64_t batch_size = engine_.job().batch_size();
    const int64_t left = run_.count() - state_.samples;
    const Batch batch{run_, state_.samples, std::min(batch_size, left),
                      std::clamp<int64_t>(left - batch_size, 0, batch_size)};
    const Outcome outcome = engine_.train(batch, update);
    // A step's outcome comes before its update has finished, so each step is timed from the outcome before it.
    const auto now = Clock::now();
    const double seconds = std::chrono::duration<double>(now - std::exchange(step_start_, now)).count();
    state_.count_step(batch.count, outcome);
    totals_.traffic = outcome.traffic;
    training_seconds_ += seconds;
    engine_.failure().attempt([&] {
      hooks_.on_step(
          {state_.step, outcome, update.learning_rate, update.loss_scale, seconds, state_.samples, state_.tokens,
           static_cast<double>(state_.samples) / static_cast<double>(std::max<int64_t>(1, settings_.epoch_samples))});
    });
    watch_.observe(state_.step, outcome);
    if (is_at_end()) watch_.check_last_step(state_.step, state_.updates, outcome);
    watch_.note_in(state_);
    if (!update.timed) return;
    const std::vector<Span> spans = engine_.timeline();
    engine_.failure().attempt([&] { hooks_.on_timeline(engine_.unrolled_step(), spans); });
  }

  // Does what is due after a step. The time for that does not count towards the next step.
  void save_and_evaluate() {
    const bool saves = scheduler_.is_due(state_, /*last=*/is_at_end(), ends_epoch());
    if (!saves && !evaluation_is_due() && !scheduler_.can_advance()) return;
    engine_.finish_together();
    const auto paused = Clock::now();
    if (scheduler_.can_advance()) scheduler_.advance();
    double save_seconds = seconds_since(paused);
    if (policy_.evaluates_first && evaluation_is_due() && !scheduler_.stopping()) evaluate();
    const auto before_save = Clock::now();
    if (saves) scheduler_.save(state_);  // usually first, since an evaluation may be long
    save_seconds += seconds_since(before_save);
    if (!is_at_end()) totals_.save_seconds += save_seconds;
    if (!policy_.evaluates_first && evaluation_is_due() && !scheduler_.stopping()) evaluate();
    step_start_ += Clock::now() - paused;
  }

  // A request to stop cuts the evaluation short, and the run repeats it when it resumes.
  void evaluate() {
    struct CutShort {};
    try {
      const auto on_progress = [&](int64_t done, int64_t samples) {
        if (hooks_.while_evaluating) hooks_.while_evaluating(done, samples);
        if (done == samples) return;
        scheduler_.is_due(state_);
        if (scheduler_.can_advance()) scheduler_.advance();
        if (scheduler_.stopping()) throw CutShort{};
      };
      const Outcome outcome = engine_.evaluate(*held_out_, on_progress, {}, scheduler_.request(), settings_.eval_ends);
      if (is_at_end() && outcome.targets > 0 && !std::isfinite(outcome.loss)) {
        throw SharedError(
            fmt::format(
                "the evaluation loss after the last step is {}, so the run has diverged. Lower the learning rate.",
                outcome.loss),
            /*bad_input=*/false);
      }
      engine_.failure().attempt([&] { hooks_.on_evaluation(state_.step, outcome); });
      scheduler_.save_if_worth_keeping(state_, outcome);
    } catch (const CutShort&) {
      if (scheduler_.is_due(state_)) scheduler_.save(state_);
    }
  }

  Engine& engine_;
  const Samples& run_;
  const Samples* held_out_;
  const TrainingSettings& settings_;
  const LoopHooks& hooks_;
  const SavePolicy& policy_;
  SaveScheduler& scheduler_;
  TrainingState state_ = policy_.start;
  OverflowWatch watch_{settings_, state_};
  TrainingTotals totals_;
  Clock::time_point step_start_;
  double training_seconds_ = 0;
};

}  // namespace

void TrainingState::count_step(int64_t its_samples, const Outcome& outcome) {
  ++step;
  samples += its_samples;
  tokens += outcome.tokens;
  updates += outcome.skipped ? 0 : 1;
}

Update next_update(const TrainingSettings& settings, const TrainingState& state, double loss_scale) {
  return {.learning_rate = settings.schedule.rate(state.updates + 1),
          .number = state.updates + 1,
          .clip_norm = settings.clip_norm,
          .loss_scale = loss_scale,
          .seed = settings.seed,
          .step = state.step + 1};
}

TrainingTotals run_training_loop(Engine& engine, const Samples& run, const Samples* held_out,
                                 const TrainingSettings& settings, const LoopHooks& hooks, const SavePolicy& policy) {
  SaveScheduler scheduler(engine, policy);
  try {
    const TrainingTotals totals = TrainingLoop(engine, run, held_out, settings, hooks, policy, scheduler).run();
    scheduler.complete();
    return totals;
  } catch (const SharedError&) {
    scheduler.complete();  // a run that has diverged still keeps what it was saving
    throw;
  }
}

}  // namespace shardwise
