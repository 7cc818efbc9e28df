// The commands. Every rank runs them; a failure that all know of is a SharedError.
#pragma once

#include "launch/console.h"
#include "launch/setup.h"
#include "runtime/communicator.h"

namespace shardwise {

void run_command(const Request& request, Communicator& communicator, Console& console);

}  // namespace shardwise
