// The command line, and the exit status: 0 done, 2 bad input, 75 saved and stopped on a signal, 1 any other failure.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "launch/commands/mpirun.h"
#include "launch/inputs/run_request.h"
#include "runtime/communicator.h"

namespace shardwise {

// It joins the ranks unless `communicator` has.
int run_command_line(const std::vector<std::string>& arguments, const Caller& caller,
                     std::unique_ptr<Communicator>& communicator, const RankLaunch& launch = {});

}  // namespace shardwise
