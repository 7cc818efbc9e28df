// The training loop: steps, their learning rate and loss scale, and the evaluations and saves between them.
#pragma once

#include <cstdint>
#include <functional>
#include <memory>

#include "sharding/engine.h"
#include "sharding/training/learning_rate.h"
#include "sharding/training/loss_scale.h"

namespace shardwise {

struct TrainingSettings {
  LearningRateSchedule schedule{};
  LossScaling loss_scaling{};
  double clip_norm = 1;  // 0: none
  uint64_t seed = 42;
  int64_t eval_steps = 0;  // 0: after the last step only
  bool eval_on_start = false;
  int64_t traced_step = 0;           // 0: none
  int64_t max_skipped_steps = 100;   // in a row, for gradients that are not finite
  int64_t epoch_samples = 0;         // 0: the run has no epochs
  bool eval_by_epoch = false;        // also evaluates after each step in which an epoch ends
  std::vector<int64_t> eval_ends{};  // as Engine::evaluate takes them
};

struct StepReport {
  int64_t step = 0;  // from 1
  Outcome outcome{};
  double rate = 0;
  double loss_scale = 1;
  double seconds = 0;
  int64_t samples = 0;  // of the run so far
  int64_t tokens = 0;   // of the run so far
  double epoch = 0;
};

// Callbacks from the training loop, which are made on every rank.
struct LoopHooks {
  std::function<void(const StepReport&)> on_step = [](const StepReport&) {};
  std::function<void(int64_t step, const Outcome&)> on_evaluation = [](int64_t, const Outcome&) {};
  EvaluationProgress while_evaluating{};
  std::function<void(const Plan&, const std::vector<Span>&)> on_timeline = [](const Plan&, const std::vector<Span>&) {};
};

// With the engine's state, all that a run's further steps depend on. Random numbers follow from the place of a sample.
struct TrainingState {
  void count_step(int64_t its_samples, const Outcome& outcome);

  int64_t step = 0;
  int64_t updates = 0;  // steps that were not skipped: the optimizer's count, and the schedule's
  int64_t samples = 0;  // how far the run has come in its order of samples
  int64_t skipped_in_a_row = 0;
  std::optional<LossScaler::State> loss_scale{};
  int64_t tokens = 0;  // that have been trained on
};

Update next_update(const TrainingSettings& settings, const TrainingState& state, double loss_scale);

// A save that has begun. It goes in phases, and every rank takes part in ending each.
class PendingSave {
 public:
  virtual ~PendingSave() = default;

  // Whether this rank is still at work on the phase. Any thread may ask.
  virtual bool is_busy() const = 0;
  // Waits for the phase on all ranks, and begins the next. Returns true if there is none. No plan may be running.
  virtual bool advance() = 0;
};

// Where a run starts, and when it saves and stops.
struct SavePolicy {
  TrainingState start{};
  bool start_is_evaluated = false;
  // It is called on every rank, and may return null for a save that is done. Without it, the rest has no effect.
  std::function<std::unique_ptr<PendingSave>(const TrainingState&)> save{};
  int64_t save_steps = 0;                                       // The last step is saved too, unless this is 0.
  double save_minutes = 0;                                      // since the last save; 0: off
  std::function<bool()> stop_requested = [] { return false; };  // on any one rank; called from any thread
  bool by_epoch = false;         // also saves after each step in which an epoch ends, and after the last
  bool evaluates_first = false;  // where a step has both, so that its checkpoint can note the result
  // Whether the step that has just been evaluated is to be saved for that.
  std::function<bool(int64_t step, const Outcome&)> is_worth_keeping = [](int64_t, const Outcome&) { return false; };
};

struct TrainingTotals {
  int64_t steps = 0;    // of this call
  int64_t updates = 0;  // of this call
  Traffic traffic{};    // of one step, as the communicator counted it
  double tokens_per_second = 0;
  TrainingState reached{};
  bool stopped = false;     // on request, and saved
  double save_seconds = 0;  // for which saves kept later steps waiting
};

// Trains on `run` up to its last sample; the last step may be short. `held_out` may be null.
// Throws SharedError when skipped steps show that the run cannot go on.
TrainingTotals run_training_loop(Engine& engine, const Samples& run, const Samples* held_out,
                                 const TrainingSettings& settings, const LoopHooks& hooks,
                                 const SavePolicy& policy = {});

}  // namespace shardwise
