// Which of a run's checkpoints has the lowest evaluation loss. Every rank keeps track of it.
#pragma once

#include <atomic>
#include <limits>
#include <optional>
#include <vector>

#include "launch/spec/run_spec.h"

namespace shardwise {

class BestCheckpoint {
 public:
  // `evaluations` are rank 0's lines of metrics.jsonl for the checkpoints that a resumed run has.
  BestCheckpoint(const RunSpec& spec, const std::vector<Json>& evaluations, Communicator& communicator);

  // Returns whether this step is now the best. It never is in a run that keeps no best checkpoint.
  bool consider(int64_t step, const Outcome& evaluation);

  // Any thread may ask.
  std::optional<int64_t> step() const { return step_ > 0 ? std::optional(step_.load()) : std::nullopt; }
  double loss() const { return loss_; }

 private:
  bool consider(int64_t step, double loss);

  std::optional<BestOptions> options_;
  std::atomic<int64_t> step_ = 0;
  double loss_ = std::numeric_limits<double>::infinity();
};

}  // namespace shardwise
