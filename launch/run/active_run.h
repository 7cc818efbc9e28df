// What train and eval share: from the configs to an engine with its weights loaded, and what came of it.
#pragma once

#include <cstdint>
#include <memory>

#include "launch/hardware/back_end.h"
#include "launch/output/console.h"
#include "launch/spec/run_spec.h"
#include "models/hf/folder.h"
#include "runtime/cpu/cores.h"
#include "sharding/training/checkpoint.h"

namespace shardwise {

// Every rank makes every call, in the order in which they stand here.
class ActiveRun {
 public:
  // Reads the configs and the files' headers.
  ActiveRun(const Request& request, Communicator& communicator, Console& console);

  const RunSpec& spec() const { return *spec_; }

  // Opens the device, writes the plans, and checks the kernels, the memory and the data. `run` is what will be read of
  // the training set, if that is opened.
  void check(const Samples* run);
  // Moves the run's start. Returns its recipe.
  Json begin_at(const TrainingState& state);
  // Says what was decided, allocates, and loads the weights or the checkpoint.
  Engine& start(const Checkpoint* checkpoint = nullptr);
  // Rank 0 passes the folder to fill; the others only send their shards.
  void save(const Path* folder);
  // The plan beside what the system and the communicator counted, each for the largest rank.
  Json summary(const Traffic& traffic, int64_t steps, double tokens_per_second) const;

  // The model's parameters, under the names that its folder has.
  const std::vector<Parameter>& exported_parameters() const;
  // All of a model's folder but its weights.
  void describe_model_in(const Path& folder) const;

 private:
  void check_kernels();
  void warn();

  Communicator& communicator_;
  Console& console_;
  CoreShare cores_;
  std::unique_ptr<RunSpec> spec_;
  std::unique_ptr<StoredWeights> stored_;
  DType save_type_ = DType::fp32;
  Programs programs_;
  Forecast forecast_;
  std::unique_ptr<BackEnd> back_end_;
  int64_t launches_before_ = 0;  // of the optimizer, by the check of the kernels
  std::unique_ptr<Engine> engine_;
};

}  // namespace shardwise
