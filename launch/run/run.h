// A run on its hardware. Every rank makes every call.
#pragma once

#include <memory>
#include <vector>

#include "launch/hardware/back_end.h"
#include "launch/output/reporter.h"
#include "launch/run/reference.h"
#include "launch/spec/memory_check.h"
#include "runtime/cpu/cores.h"
#include "runtime/cpu/disk_file.h"
#include "sharding/engine.h"
#include "sharding/training/checkpoint.h"

namespace shardwise {

class Run {
 public:
  // Does all that can fail on bad input before output_dir is touched or an arena is allocated. It reads the model and
  // the data, compares the ranks, opens the device, settles the strategy and writes the plans. On the way it checks the
  // kernels, the memory and the data, and reserves the disk's space.
  Run(const Settings& settings, const RunRequest& request, Communicator& communicator, const Reporter& reporter);

  // Reports what has been decided, allocates the arenas, and loads the `checkpoint`, or without one the starting
  // weights.
  void start(const Checkpoint* checkpoint = nullptr);
  // Replaces the weights with those of one of this run's checkpoints, whose files it verifies.
  void go_back_to(const Path& checkpoint);

  // The first `samples` training samples, epoch after epoch, in the order in which the run takes them. They live as
  // long as the run.
  const Samples& training_order(int64_t samples);

  // data.eval, which the run must have. Only after start().
  const Samples& evaluation_set();

  // The plan, beside what the system and the communicator counted on the largest rank.
  Json summary(const Traffic& traffic, int64_t steps, double tokens_per_second) const;

  RunSpec& spec() const { return *spec_; }
  const BackEnd& back_end() const { return *back_end_; }
  const CoreShare& cores() const { return cores_; }
  const Forecast& forecast() const { return forecast_; }
  // Only after start().
  Engine& engine() const { return *engine_; }

 private:
  void settle_with_routes();
  void load(const StateReader& resumed) const;
  void score_with_reference();
  // Adds the reference's scores, if the task has them.
  const Samples& completed(const Samples& samples);
  void warn() const;

  Communicator& communicator_;
  const Reporter& reporter_;
  CoreShare cores_;
  std::unique_ptr<RunSpec> spec_;
  std::unique_ptr<BackEnd> back_end_;
  AvailableMemory available_;
  Programs programs_;  // until start() hands them to the engine
  Forecast forecast_;
  std::unique_ptr<DiskFile> disk_;  // null if nothing is kept there
  int64_t launches_before_ = 0;     // the optimizer's launches during the check of the kernels
  std::optional<ReferenceScores> reference_;
  std::vector<std::unique_ptr<const Samples>> orders_;
  std::unique_ptr<Engine> engine_;  // last, since its streams use the other members
};

}  // namespace shardwise
