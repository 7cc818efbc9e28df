// `shardwise calibrate`: measures the machine at hand, with all ranks at work at once, and writes its hardware file.
#pragma once

#include "launch/output/console.h"
#include "launch/spec/run_spec.h"

namespace shardwise {

void calibrate_command(const Request& request, Communicator& communicator, Console& console);

}  // namespace shardwise
