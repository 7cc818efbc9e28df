#include "launch/run/stop_signals.h"

#include <fmt/format.h>
#include <unistd.h>

#include <atomic>
#include <csignal>
#include <initializer_list>

#include "runtime/io/file.h"
#include "runtime/mpi/mpi_communicator.h"

namespace shardwise {
namespace {

std::atomic<bool> requested = false;  // a handler can reach nothing but a global

}  // namespace

void catch_stop_signals() {
  for (const int number : {SIGTERM, SIGINT, SIGUSR1}) {
    struct sigaction action{};
    action.sa_handler = [](int /*number*/) { requested = true; };
    action.sa_flags = static_cast<int>(SA_RESTART | (number == SIGINT ? SA_RESETHAND : 0));
    ::sigaction(number, &action, nullptr);
  }
}

bool stop_was_requested() { return requested; }

void forget_stop_request() { requested = false; }

std::string how_to_stop() {
  if (!started_by_launcher() || !environment(supervised_variable).empty()) return "Ctrl-C saves and stops";
  if (environment("OMPI_COMM_WORLD_SIZE").empty() && !environment("SLURM_STEP_ID").empty()) {
    return fmt::format("`scancel --signal=USR1 {}.{}` saves and stops", environment("SLURM_JOB_ID"),
                       environment("SLURM_STEP_ID"));
  }
  return fmt::format("`kill -USR1 {}` on rank 0's host saves and stops; Ctrl-C leaves no time to save", ::getpid());
}

}  // namespace shardwise
