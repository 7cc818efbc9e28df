// Where a run begins: afresh, at a checkpoint, or not at all because it is finished.
#pragma once

#include <optional>

#include "launch/run/active_run.h"
#include "launch/run/run_folder.h"
#include "sharding/training/checkpoint.h"

namespace shardwise {

struct Beginning {
  std::optional<Checkpoint> checkpoint{};
  bool continues_folder = false;  // the checkpoint is output_dir's own
  bool finished = false;
  Json recipe{};
};

// Every rank calls it, and rank 0 with its folder. It moves the runner to the checkpoint's step, refuses what would
// mix two runs, and changes no file.
Beginning find_beginning(Runner& runner, const RunFolder* folder, Communicator& communicator, Console& console);

// For a checkpoint's notes.
Json notes_of(const Setup& setup, const Json& recipe);

}  // namespace shardwise
