// Decides where a run starts: afresh, at a checkpoint, or not at all because it is finished.
#pragma once

#include <optional>

#include "launch/output/console.h"
#include "launch/run/run_folder.h"
#include "launch/spec/run_spec.h"
#include "sharding/training/checkpoint.h"

namespace shardwise {

struct ResumePoint {
  TrainingState state() const { return checkpoint ? checkpoint->state() : TrainingState{}; }

  std::optional<Checkpoint> checkpoint{};
  bool continues_folder = false;  // the checkpoint is one of output_dir's own
  bool finished = false;
};

// Every rank calls it, and only rank 0 has a folder. It refuses what would mix two runs, and changes no file.
ResumePoint find_resume_point(const SettledJob& settled, const RunFolder* folder, Communicator& communicator,
                              Console& console);

// What a checkpoint of this run notes about it, for a later find_resume_point().
Json notes_of(const RunSpec& spec);

}  // namespace shardwise
