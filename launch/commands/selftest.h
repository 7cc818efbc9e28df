// `shardwise selftest`: the kernels, the collectives and short training runs on the chosen hardware, each against
// one CPU thread, as a table for a bug report.
#pragma once

#include "launch/output/console.h"
#include "launch/spec/run_spec.h"

namespace shardwise {

// Throws SharedError after the table if any row failed.
void selftest_command(const Request& request, Communicator& communicator, Console& console);

}  // namespace shardwise
