#include "runtime/cpu/thread_pool.h"

#include <pmmintrin.h>

#include <algorithm>
#include <utility>

// The one call needed of oneDNN's OpenMP runtime. Declared here because omp.h belongs to a single compiler.
extern "C" void omp_set_num_threads(int count);

namespace shardwise {

void prepare_kernel_thread() {
  _mm_setcsr(_mm_getcsr() | _MM_FLUSH_ZERO_ON | _MM_DENORMALS_ZERO_ON);
  omp_set_num_threads(1);
}

ThreadPool::ThreadPool(int threads) {
  for (int worker = 1; worker < threads; ++worker) workers_.emplace_back([this, worker] { serve(worker); });
}

ThreadPool::~ThreadPool() {
  {
    const std::lock_guard lock(mutex_);
    stopping_ = true;
  }
  started_.notify_all();
  for (std::thread& worker : workers_) worker.join();
}

void ThreadPool::run(int64_t count, Task task) {
  if (count <= 1 || workers_.empty()) {
    for (int64_t index = 0; index < count; ++index) task(index, 0);
    return;
  }
  std::unique_lock lock(mutex_);
  task_ = &task;
  count_ = count;
  next_ = 0;
  vacancies_ = static_cast<int>(std::min(count - 1, std::ssize(workers_)));
  lock.unlock();
  started_.notify_all();
  take_tasks(0);

  lock.lock();
  vacancies_ = 0;  // a worker that has not woken yet is not waited for
  finished_.wait(lock, [&] { return busy_ == 0; });
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void ThreadPool::take_tasks(int worker) {
  try {
    for (int64_t index = next_++; index < count_; index = next_++) (*task_)(index, worker);
  } catch (...) {
    const std::lock_guard lock(mutex_);
    failure_ = std::current_exception();
  }
}

void ThreadPool::serve(int worker) {
  prepare_kernel_thread();
  std::unique_lock lock(mutex_);
  while (true) {
    started_.wait(lock, [&] { return stopping_ || vacancies_ > 0; });
    if (stopping_) return;
    --vacancies_;
    ++busy_;
    lock.unlock();
    take_tasks(worker);
    lock.lock();
    if (--busy_ == 0) finished_.notify_one();
  }
}

}  // namespace shardwise
