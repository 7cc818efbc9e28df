// The command line, and the exit status: 0 done, 2 bad input, 75 saved and stopped on a signal, 1 any other failure.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "launch/commands/mpirun.h"
#include "launch/trainer.h"
#include "runtime/communicator.h"

namespace shardwise {

// Without a `workload`, the configs name the model and the data. It joins the ranks unless `communicator` has.
int run_command_line(const std::vector<std::string>& arguments, const Workload* workload,
                     std::unique_ptr<Communicator>& communicator, const RankLaunch& launch = {});

}  // namespace shardwise
