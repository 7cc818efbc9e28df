// What a run changes about its whole process: signal handlers, the environment, and MPI.
#pragma once

#include <array>
#include <csignal>
#include <memory>

#include "runtime/communicator.h"

namespace shardwise {

// Sets up CUDA's environment, and joins the ranks that a launcher has started. A process may do so only once.
std::unique_ptr<Communicator> start_ranks();

// A closed pipe, or a limit on file sizes, then gives an error from the write instead of ending the process.
void ignore_output_signals();

// At its end, puts back the handlers of all signals that a run takes over, and forgets any request to stop.
class SignalKeeper {
 public:
  SignalKeeper();
  SignalKeeper(const SignalKeeper&) = delete;
  SignalKeeper& operator=(const SignalKeeper&) = delete;
  ~SignalKeeper();

 private:
  static constexpr std::array numbers{SIGTERM, SIGINT, SIGUSR1, SIGPIPE, SIGXFSZ, SIGCHLD};

  std::array<struct sigaction, numbers.size()> handlers_{};
};

}  // namespace shardwise
