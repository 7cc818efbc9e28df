// Where a run begins: afresh, at a checkpoint, or not at all because it is finished.
#pragma once

#include <optional>

#include "launch/run/active_run.h"
#include "launch/run/run_folder.h"
#include "sharding/training/checkpoint.h"

namespace shardwise {

struct ResumePoint {
  std::optional<Checkpoint> checkpoint{};
  bool continues_folder = false;  // the checkpoint is output_dir's own
  bool finished = false;
  Json identity{};
};

// Every rank calls it, and rank 0 with its folder. It moves the runner to the checkpoint's step, refuses what would
// mix two runs, and changes no file.
ResumePoint find_resume_point(ActiveRun& active, const RunFolder* folder, Communicator& communicator, Console& console);

// For a checkpoint's notes.
Json notes_of(const RunSpec& spec, const Json& identity);

}  // namespace shardwise
