#include "runtime/cuda/deadline.h"

#include <cstdio>
#include <cstdlib>
#include <utility>

namespace shardwise::cuda {

void exit_with_error(int rank, const std::string& message) {
  std::fprintf(stderr, "\nerror: rank %d: %s\n", rank, message.c_str());
  std::_Exit(1);
}

Deadline::Deadline(int rank, std::chrono::duration<double> timeout, std::string message)
    : message_(std::move(message)), timer_([this, rank, timeout](const std::stop_token& stop) {
        std::condition_variable_any alarm;
        std::unique_lock lock(mutex_);
        while (!alarm.wait_for(lock, stop, std::chrono::milliseconds(200), [&] { return stop.stop_requested(); })) {
          if (waited_.so_far() >= timeout) exit_with_error(rank, message_);
        }
      }) {}

void Deadline::restart() {
  const std::lock_guard lock(mutex_);
  waited_ = {};
}

void Deadline::set_message(std::string message) {
  const std::lock_guard lock(mutex_);
  message_ = std::move(message);
}

}  // namespace shardwise::cuda
