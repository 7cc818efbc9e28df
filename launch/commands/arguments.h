// Parses the command line into a command that is ready to run.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "launch/inputs/run_request.h"
#include "launch/output/console.h"
#include "runtime/communicator.h"

namespace shardwise {

struct Invocation {
  // Every rank calls it. It returns false if a run has saved and stopped before its end.
  std::function<bool(Communicator&, Console&)> run{};
  std::optional<int> ranks{};      // that --ranks asks for
  bool takes_fewer_ranks = false;  // It may use only some of the ranks that a launcher has started.
  bool saves_on_signal = false;
  std::vector<std::string> script{};  // For `run`: a Python script and its arguments, in place of all the above.
};

// Returns none after --help or --version.
std::optional<Invocation> parse_arguments(const std::vector<std::string>& arguments, const Caller& caller,
                                          Console& console);

}  // namespace shardwise
