// One output_dir that is started again and again.
#pragma once

#include "e2e/program.h"

namespace shardwise {

std::vector<Json> without_speed(std::vector<Json> lines);

// Ten steps with dropout and shuffling, three micro-batches a rank on two, through nearly three epochs.
struct LongRun {
  explicit LongRun(const Words& its_settings = {});

  Words arguments(const Words& more = {}) const;
  Exit start(int ranks, const Words& more = {}) const { return run_process(launcher(ranks) + arguments(more)); }
  // Requires that it ends well.
  const LongRun& run(int ranks, const Words& more = {}) const;
  // As if it had been killed once its last step was saved.
  void run_to(int step, int ranks, const Words& more = {}) const;

  // The losses, norms, rates and scales, and the bytes of the weights.
  std::string outcome() const;
  Words checkpoints() const;

  Scratch scratch;
  Path folder = scratch / "out";
  Words settings;
};

}  // namespace shardwise
