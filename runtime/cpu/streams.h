// The CPU's streams: one thread each, which works off a queue in order and can wait for another's progress.
#pragma once

#include <array>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>

#include "runtime/device.h"

namespace shardwise {

// After a task has thrown, all later ones are dropped, and both synchronize calls throw its exception.
class Streams {
 public:
  // The moment at which a stream has finished this many tasks.
  struct Mark {
    Stream stream = Stream::compute;
    int64_t tasks = 0;
  };

  Streams();
  Streams(const Streams&) = delete;
  Streams& operator=(const Streams&) = delete;
  ~Streams();

  void push(Stream stream, std::function<void()> work);
  void push_wait(Stream stream, Mark mark);
  Mark mark(Stream stream);

  void synchronize(Mark mark);
  void synchronize();

 private:
  struct Task {
    Mark after{};
    std::function<void()> work{};
  };
  static constexpr int64_t none_awaited = INT64_MAX;
  struct Lane {
    std::deque<Task> queue;
    int64_t pushed = 0;
    int64_t finished = 0;
    int64_t awaited = none_awaited;  // the earliest mark that a thread waits for; no task before it wakes anyone
    std::condition_variable has_tasks;
    std::condition_variable progressed;
    std::thread thread;
  };

  void push_task(Stream stream, Task task);
  void await(std::unique_lock<std::mutex>& lock, Mark mark);
  void serve(Lane& lane);

  std::mutex mutex_;
  bool stopping_ = false;
  std::exception_ptr failure_;
  std::array<Lane, stream_count> lanes_;
};

}  // namespace shardwise
