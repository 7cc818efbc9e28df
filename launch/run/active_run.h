// A run with its arenas allocated and its weights loaded. Every rank makes every call.
#pragma once

#include <memory>

#include "launch/run/run.h"
#include "sharding/training/checkpoint.h"

namespace shardwise {

class ActiveRun {
 public:
  // Prints what has been decided, and then loads the `checkpoint`, or without one the starting weights. It takes the
  // programs out of `prepared`, which must outlive it.
  ActiveRun(PreparedRun& prepared, const RunSpec& spec, const Checkpoint* checkpoint, Communicator& communicator,
            Console& console);

  Engine& engine() const { return *engine_; }

  // Replaces the weights with those of one of this run's checkpoints, whose files it verifies.
  void go_back_to(const Path& checkpoint, Console& console) const;

  // Writes a Hugging Face folder, or with LoRA a PEFT folder. Rank 0 passes the folder, and the others only send their
  // shards. It fails on every rank if no weight has changed. Rank 0 gets a sentence on the weights' type, or nothing.
  std::string save(const Path* folder) const;
  // Writes the files that such a folder and a checkpoint have beside the weights. It is for rank 0 alone.
  void describe_model_in(const Path& folder) const;

  // The plan, beside what the system and the communicator counted on the largest rank.
  Json summary(const Traffic& traffic, int64_t steps, double tokens_per_second) const;

 private:
  std::string write_model(const Path& folder, bool& has_changed) const;
  void warn(const CoreShare& cores, Console& console) const;
  void load(const StateReader& resumed, Console& console) const;

  const RunSpec& spec_;
  Communicator& communicator_;
  Device& device_;
  Forecast forecast_;
  int64_t launches_before_;  // of the optimizer, by the check of the kernels
  std::unique_ptr<Engine> engine_;
};

}  // namespace shardwise
