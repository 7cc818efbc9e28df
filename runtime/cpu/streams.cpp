#include "runtime/cpu/streams.h"

#include <algorithm>

#include "runtime/cpu/thread_pool.h"

namespace shardwise {

Streams::Streams() {
  for (Lane& lane : lanes_) lane.thread = std::thread([this, &lane] { serve(lane); });
}

Streams::~Streams() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  for (Lane& lane : lanes_) lane.has_tasks.notify_one();
  for (Lane& lane : lanes_) lane.thread.join();
}

void Streams::push(Stream stream, std::function<void()> work) { push_task(stream, {.work = std::move(work)}); }

void Streams::push_wait(Stream stream, Mark mark) { push_task(stream, {.after = mark}); }

void Streams::push_task(Stream stream, Task task) {
  Lane& lane = lanes_[index_of(stream)];
  {
    const std::lock_guard lock(mutex_);
    lane.queue.push_back(std::move(task));
    ++lane.pushed;
  }
  lane.has_tasks.notify_one();
}

Streams::Mark Streams::mark(Stream stream) {
  const std::lock_guard lock(mutex_);
  return {stream, lanes_[index_of(stream)].pushed};
}

void Streams::await(std::unique_lock<std::mutex>& lock, Mark mark) {
  Lane& lane = lanes_[index_of(mark.stream)];
  while (lane.finished < mark.tasks) {
    lane.awaited = std::min(lane.awaited, mark.tasks);
    lane.progressed.wait(lock);
  }
}

void Streams::synchronize(Mark mark) {
  std::unique_lock lock(mutex_);
  await(lock, mark);
  if (failure_) std::rethrow_exception(failure_);
}

void Streams::synchronize() {
  std::unique_lock lock(mutex_);
  for (size_t stream = 0; stream < stream_count; ++stream) {
    await(lock, {static_cast<Stream>(stream), lanes_[stream].pushed});
  }
  if (failure_) std::rethrow_exception(failure_);
}

void Streams::serve(Lane& lane) {
  prepare_kernel_thread();
  std::unique_lock lock(mutex_);
  while (true) {
    lane.has_tasks.wait(lock, [&] { return stopping_ || !lane.queue.empty(); });
    if (lane.queue.empty()) return;
    Task task = std::move(lane.queue.front());
    lane.queue.pop_front();
    await(lock, task.after);
    if (task.work && !failure_) {
      lock.unlock();
      std::exception_ptr failure;
      try {
        task.work();
      } catch (...) {
        failure = std::current_exception();
      }
      task.work = nullptr;
      lock.lock();
      if (!failure_) failure_ = failure;
    }
    if (++lane.finished < lane.awaited) continue;
    lane.awaited = none_awaited;  // Threads that wait for a later task will set it again.
    lane.progressed.notify_all();
  }
}

}  // namespace shardwise
