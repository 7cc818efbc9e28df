// `--ranks`: starts this program again under mpirun, and turns Ctrl-C into a request to save and stop.
#pragma once

#include <string>
#include <vector>

#include "launch/output/console.h"

namespace shardwise {

// An empty member stands for this process's own: the mpirun beside it or on the PATH, and its own command line.
struct RankLaunch {
  std::string mpirun{};
  std::vector<std::string> command{};  // that each rank runs
  std::string python{};                // that has the package. Only the package's own command knows it
};

// Returns the job's exit status. If `can_save`, the first stop signal lets the ranks save; a second ends them at once.
int run_under_mpirun(const RankLaunch& launch, int ranks, bool can_save, Console& console);

}  // namespace shardwise
