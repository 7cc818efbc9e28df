// The commands. Every rank runs them; a failure that all know of is a SharedError.
#pragma once

#include "launch/commands/train.h"
#include "launch/output/console.h"
#include "runtime/communicator.h"

namespace shardwise {

Ending run_command(const Request& request, Communicator& communicator, Console& console);

}  // namespace shardwise
