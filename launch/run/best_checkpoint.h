// Which of a run's checkpoints has the best evaluation. Every rank keeps track of it.
#pragma once

#include <optional>
#include <vector>

#include "launch/run/run_notes.h"
#include "launch/spec/run_spec.h"

namespace shardwise {

// Stands for the evaluation set and the metric by which a run chooses. Empty if it keeps no best checkpoint.
std::string best_measure(const RunSpec& spec);

class BestCheckpoint {
 public:
  // A resumed run goes on from the `record` in its checkpoint.
  BestCheckpoint(const RunSpec& spec, const std::optional<BestRecord>& record);

  // For a run that has no record, since it has not kept its best so far. `evaluations` are rank 0's lines of
  // metrics.jsonl for the checkpoints that it has.
  void recall(const std::vector<Json>& evaluations, Communicator& communicator);
  // Returns whether this step is now the best. It never is in a run that keeps no best checkpoint.
  bool consider(int64_t step, const Outcome& evaluation);

  // None in such a run.
  std::optional<BestRecord> record() const { return options_ ? std::optional(record_) : std::nullopt; }

 private:
  bool consider(int64_t step, double value);

  const RunSpec& spec_;
  std::optional<BestOptions> options_;
  BestRecord record_;
};

}  // namespace shardwise
