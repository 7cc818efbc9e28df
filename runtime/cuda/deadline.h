// Ends the process when a wait for other ranks lasts too long. NCCL has no timeout, and any CUDA or NCCL call may be
// the one that is stuck, so the thread that keeps the time makes none.
#pragma once

#include <chrono>
#include <condition_variable>
#include <mutex>
#include <string>
#include <thread>

#include "runtime/io/waiting_time.h"

namespace shardwise::cuda {

// Prints an error, and exits with status 1 without unwinding. The launcher then ends the other ranks.
[[noreturn]] void exit_with_error(int rank, const std::string& message);

class Deadline {
 public:
  // The time runs from here. `message` is printed if it runs out.
  Deadline(int rank, std::chrono::duration<double> timeout, std::string message);

  void restart();
  void set_message(std::string message);

 private:
  std::mutex mutex_;
  WaitingTime waited_;
  std::string message_;
  std::jthread timer_;
};

}  // namespace shardwise::cuda
