// `shardwise calibrate`: measures the machine at hand, with all ranks at work at once, and writes its hardware file.
#pragma once

#include "launch/console.h"
#include "launch/setup.h"

namespace shardwise {

void calibrate_command(const Request& request, Communicator& communicator, Console& console);

}  // namespace shardwise
