// Spreads numbered tasks over a fixed set of threads. Idle threads sleep.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <exception>
#include <mutex>
#include <thread>
#include <vector>

#include "runtime/cpu/function_ref.h"

namespace shardwise {

// For every thread that runs kernels: denormal numbers become zero, since they cost some CPUs a hundred
// cycles each, and oneDNN starts no threads of its own.
void prepare_kernel_thread();

class ThreadPool {
 public:
  // The thread that calls run() is one of the `threads`, as worker 0.
  explicit ThreadPool(int threads);
  ThreadPool(const ThreadPool&) = delete;
  ThreadPool& operator=(const ThreadPool&) = delete;
  ~ThreadPool();

  int threads() const { return static_cast<int>(workers_.size()) + 1; }

  using Task = FunctionRef<void(int64_t index, int worker)>;
  // Calls the task for each index below `count`, in no fixed order.
  void run(int64_t count, Task task);

 private:
  void take_tasks(int worker);
  void serve(int worker);

  std::mutex mutex_;
  std::condition_variable started_;
  std::condition_variable finished_;
  const Task* task_ = nullptr;
  int64_t count_ = 0;
  std::atomic<int64_t> next_ = 0;
  int vacancies_ = 0;  // workers that may still join the current run
  int busy_ = 0;
  bool stopping_ = false;
  std::exception_ptr failure_;
  std::vector<std::thread> workers_;
};

}  // namespace shardwise
