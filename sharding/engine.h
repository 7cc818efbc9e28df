// Runs a job: holds its compiled plans and the arenas that they share, and launches loads, steps, evaluations and
// saves.
#pragma once

#include <cstdint>
#include <functional>
#include <map>
#include <span>

#include "runtime/plan/executor.h"
#include "runtime/plan/step_arguments.h"
#include "sharding/job.h"
#include "sharding/loss_sums.h"
#include "sharding/schedule/weights_io.h"

namespace shardwise {

// The memory and traffic that a job will take, known before anything is allocated.
struct Forecast {
  MemoryUse memory{};
  int64_t plan_bytes = 0;  // about how much host memory the plans themselves take, beside the arenas
  // Per training step, or per wave of an evaluation.
  Traffic traffic{};
  DiskTraffic disk_traffic{};
  int64_t bytes_leaving_host = 0;  // summed over all ranks on this rank's host
};

Forecast forecast(const Job& job);

// A job that only evaluates has only the first three programs.
struct Programs {
  Program load{};
  Program refresh{};
  Program evaluate{};
  Program train{};
  Program save{};
  Program load_states{};
  Program save_state{};
  std::map<int64_t, Program>
      shorter_steps{};  // With packing: training steps with fewer micro-batches, by their number.

  Forecast forecast() const;
};

Programs compile(const Job& job);

// The samples of one step, from `first` on. The last step of a run may have fewer than the batch size.
struct Batch {
  const Samples& samples;
  int64_t first = 0;
  int64_t count = 0;
  int64_t next_count =
      0;  // The next step's count, so that it can be read ahead. `samples` must then live until finish().
};

struct Update {
  double learning_rate = 0;
  int64_t number = 1;  // as UpdateSlice::update
  double clip_norm = 0;
  double loss_scale = 1;
  uint64_t seed = 0;   // of dropout and stochastic rounding
  bool timed = false;  // for Engine::timeline
  RequestSource request{};
  int64_t step = 0;  // Stochastic rounding uses other noise in each step.
};

// The result of a step, or of an evaluation.
struct Outcome {
  double loss = 0;  // the weighted sum of the terms' means. It is NaN without targets
  double gradient_norm = 0;
  bool skipped = false;
  int64_t tokens = 0;
  int64_t targets = 0;                // the divisor of the first term
  Traffic traffic{};                  // as the communicator counted it. In an evaluation, for one wave
  std::vector<double> part_losses{};  // of an evaluation in parts
  std::vector<double> terms{};        // the mean of each of the model's loss terms
};

using EvaluationProgress = std::function<void(int64_t samples_done, int64_t samples)>;

// Every rank makes the same calls in the same order. If a sample, a unit or the optimizer throws on one rank, all ranks
// throw a SharedError, at the latest in finish_together().
class Engine {
 public:
  // Allocates the arenas. Only a job that offloads to a disk needs the `disk`. The caller may add its own exceptions to
  // `failure`.
  Engine(const Job& job, Programs programs, Device& device, Communicator& communicator, Disk* disk = nullptr,
         std::shared_ptr<DeferredFailure> failure = {});

  // The optimizer's states start at zero, unless load_states() follows.
  void load(const WeightSource& source, const Nf4Source& packed = {});
  void load_states(const StateReader& reader);
  // Returns as soon as the loss and the gradient norm are known. The update may still be running, and later calls wait
  // for it.
  Outcome train(const Batch& batch, const Update& update);
  // Evaluates every sample once, without dropout. The callbacks are optional. `part_ends` divides the samples into
  // consecutive parts, each of which also gets its own loss. Its last entry must be the number of samples.
  Outcome evaluate(const Samples& samples, const EvaluationProgress& on_progress = {},
                   const PredictionSink& on_prediction = {}, const RequestSource& request = {},
                   std::span<const int64_t> part_ends = {});
  // An evaluation for its predictions. In a reproducible run, each sample's bits are independent of the other samples.
  void predict(const Samples& samples, const EvaluationProgress& on_progress, const PredictionSink& on_prediction);
  // The largest request that any rank made in the latest step, or in the latest wave of an evaluation.
  int64_t request() const { return request_; }
  // Gathers the master weights on rank 0, and gives them to its sink.
  void save(const WeightSink& sink);
  // Returns a function that gives this rank's shard of every state to a sink. No collective is involved. With
  // background saves the state is copied now, and any thread may call the function while training goes on, up to the
  // next call of state_reader(). Without them, call the function before anything else on the engine.
  std::function<void(const StateSink&)> state_reader();
  // Waits until nothing is running on this rank.
  void finish() { executor_.finish(); }
  // The same, and then throws on every rank if any has failed. Call it before anything is saved.
  void finish_together();
  DeferredFailure& failure() const { return *failure_; }

  // Returns when each op of unrolled_step() ran in the latest step, which must have been timed.
  std::vector<Span> timeline() { return executor_.timeline(); }
  Plan unrolled_step() const;

  const Job& job() const { return job_; }
  Communicator& communicator() const { return communicator_; }
  const Arena& arena(Space space) const { return executor_.arena(space); }

 private:
  // What the latest step has read ahead.
  struct Staged {
    const Samples* samples = nullptr;
    Rows rows{};
    uint64_t noise_key = 0;

    bool operator==(const Staged&) const = default;
  };

  // Takes this rank's micro-batches from `all`, and adds empty ones until there are `count`.
  StepArguments own_share(const Samples& samples, std::vector<Rows> all, int64_t count) const;
  Rows as_tree(Rows rows, const Samples& samples) const;
  Rows first_of_next_step(const Batch& batch) const;
  // `dealing` says how many samples go into a micro-batch.
  Outcome evaluate_as(const Strategy& dealing, const Samples& samples, const EvaluationProgress& on_progress,
                      const PredictionSink& on_prediction, const RequestSource& request,
                      std::span<const int64_t> part_ends);
  // Adds the sums of the loss terms to `sums`.
  StepResult run(const Program& program, StepArguments arguments, LossSums& sums, bool timed = false);

  const Job& job_;
  Communicator& communicator_;
  std::shared_ptr<DeferredFailure> failure_;
  Programs programs_;
  Executor executor_;
  int64_t latest_accumulation_ = 0;
  Staged staged_;
  int64_t request_ = 0;
  Traffic traffic_;  // of the latest run
};

}  // namespace shardwise
