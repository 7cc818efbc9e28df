// Decides where a run starts: afresh, at a checkpoint, or not at all because it is finished.
#pragma once

#include <optional>

#include "launch/output/reporter.h"
#include "launch/run/run_folder.h"
#include "launch/spec/run_spec.h"
#include "sharding/training/checkpoint.h"

namespace shardwise {

struct ResumePoint {
  TrainingState state() const { return checkpoint ? checkpoint->state() : TrainingState{}; }

  std::optional<Checkpoint> checkpoint{};
  bool continues_folder = false;  // the checkpoint is one of output_dir's own
  bool finished = false;
  std::optional<BestRecord> best{};  // whose checkpoint has been found whole
  bool trusts_log = false;           // the evaluations in metrics.jsonl are on this run's set, and may choose the best
};

// Refuses a checkpoint of a run with other settings, unless resume_with_changes is set.
void check_checkpoint_suits(const Checkpoint& checkpoint, const RunSpec& spec, const Reporter& reporter);

// Every rank calls it, and only rank 0 has a folder. It refuses what would mix two runs, and changes no file.
// The `spec` is left to start at that point.
ResumePoint find_resume_point(RunSpec& spec, const RunFolder* folder, Communicator& communicator,
                              const Reporter& reporter);

// What a checkpoint of this run notes about it, for a later find_resume_point().
RunNotes notes_of(const RunSpec& spec, const std::optional<BestRecord>& best);
// The same for summary.json.
void add_notes_to_summary(Json& summary, const RunSpec& spec, const std::optional<BestRecord>& best);

}  // namespace shardwise
