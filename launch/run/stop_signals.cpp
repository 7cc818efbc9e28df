#include "launch/run/stop_signals.h"

#include <atomic>
#include <csignal>
#include <initializer_list>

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

}  // namespace shardwise
