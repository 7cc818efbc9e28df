// `--ranks`: starts this program again under mpirun, and turns Ctrl-C into a request to save and stop.
#pragma once

#include "launch/output/console.h"

namespace shardwise {

// Returns the job's exit status. If `can_save`, the first stop signal lets the ranks save; a second ends them at once.
int run_under_mpirun(int ranks, bool can_save, Console& console);

}  // namespace shardwise
