// The hardware, opened for a command that tries it out and has no config.
#pragma once

#include "launch/hardware/back_end.h"
#include "runtime/cpu/cores.h"

namespace shardwise {

struct Diagnostics {
  // Every rank calls it. It refuses any key but device, threads and stall_timeout.
  Diagnostics(const std::vector<std::string>& assignments, const char* command, Communicator& communicator);

  CoreShare cores;
  Settings settings;
  Hardware hardware;
  int threads;
  BackEnd back_end;
};

}  // namespace shardwise
