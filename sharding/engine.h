// Runs a job. It holds the job's plans, the arenas that they share, and the calls that launch them.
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
  Traffic traffic{};               // of a training step, or of one wave of an evaluation
  int64_t plan_bytes = 0;          // about what the plans themselves take of host memory, beside the arenas
  DiskTraffic disk_traffic{};      // these two are of what `traffic` is of
  int64_t bytes_leaving_host = 0;  // from all ranks of this one's host
};

Forecast forecast(const Job& job);

// A job that only evaluates leaves `train` and those after it empty.
struct Programs {
  Program load{};
  Program refresh{};
  Program evaluate{};
  Program train{};
  Program save{};
  Program load_states{};
  Program save_state{};
  std::map<int64_t, Program> shorter_steps{};  // with packing: `train` for fewer micro-batches, by their number

  Forecast forecast() const;
};

Programs compile(const Job& job);

// Samples first to first + count - 1: a step's worth, or fewer.
struct Batch {
  const Samples& samples;
  int64_t first = 0;
  int64_t count = 0;
  int64_t next_count = 0;  // of the step that follows, if known. `samples` must then live until finish()
};

struct Update {
  double learning_rate = 0;
  int64_t number = 1;  // as UpdateSlice::update
  double clip_norm = 0;
  double loss_scale = 1;
  uint64_t seed = 0;   // of dropout and stochastic rounding
  bool timed = false;  // for Engine::timeline
  RequestSource request{};
  int64_t step = 0;  // each rounds with noise of its own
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

// Every rank makes the same calls in the same order.
class Engine {
 public:
  // Allocates the arenas. The `disk` is for a job that keeps something there.
  Engine(const Job& job, Programs programs, Device& device, Communicator& communicator, Disk* disk = nullptr);

  // The optimizer's states start at zero, unless load_states() follows.
  void load(const WeightSource& source, const Nf4Source& packed = {});
  void load_states(const StateReader& reader);
  // Returns once the outcome is known. The update may still be under way, and later calls are ordered after it.
  Outcome train(const Batch& batch, const Update& update);
  // Counts every sample once, without dropout. The callbacks are optional. With `part_ends`, of which the last is the
  // count of the samples, the stretch before each also gets a loss of its own.
  Outcome evaluate(const Samples& samples, const EvaluationProgress& on_progress = {},
                   const PredictionSink& on_prediction = {}, const RequestSource& request = {},
                   std::span<const int64_t> part_ends = {});
  // The largest of the ranks' requests in the latest step, or wave of an evaluation.
  int64_t request() const { return request_; }
  // Only rank 0's sink is called.
  void save(const WeightSink& sink);
  // Returns the call that gives a sink this rank's share of the state. Neither makes a collective call. With background
  // saves, the state is copied here, and any thread may make that call while training goes on, up to the next copy.
  // Otherwise the call is the engine's next.
  std::function<void(const StateSink&)> state_reader();
  void finish() { executor_.finish(); }

  // Of the step before, which must have been timed: a span for each op of unrolled_step().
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

  // This rank's part of `all`, filled up with empty ones to `count`.
  StepArguments own_share(const Samples& samples, std::vector<Rows> all, int64_t count) const;
  Rows first_of_next_step(const Batch& batch) const;
  // Adds the sums of the loss terms to `sums`.
  StepResult run(const Program& program, StepArguments arguments, LossSums& sums, bool timed = false);

  const Job& job_;
  Communicator& communicator_;
  Programs programs_;
  Executor executor_;
  int64_t latest_accumulation_ = 0;
  Staged staged_;
  int64_t request_ = 0;
  Traffic traffic_;  // of the latest run
};

}  // namespace shardwise
