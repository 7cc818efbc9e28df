// The threads behind one stream's kernels, each with its primitives and its part of the workspace.
#pragma once

#include <atomic>
#include <cstdint>
#include <vector>

#include "runtime/cpu/function_ref.h"
#include "runtime/cpu/gemm.h"
#include "runtime/cpu/thread_pool.h"
#include "runtime/error.h"
#include "runtime/tensor.h"

namespace shardwise {

// The oneDNN primitives and the workspace that only one task uses at a time.
struct Worker {
  Gemm& gemm;
  Carver memory;
};

// Lets parallel tasks do the last part of their work one at a time, in the order of their indices. Tasks start in that
// order too, so this cannot deadlock.
class Turns {
 public:
  // Calls task(await_turn). Either every task calls await_turn() or none does. If one throws, the others stop waiting.
  template <class Task>
  void run(int64_t index, const Task& task) {
    try {
      task([&] {
        for (int64_t ended = ended_; ended < index; ended = ended_) ended_.wait(ended);
      });
      ++ended_;
    } catch (...) {
      ended_ = INT64_MAX / 2;
      ended_.notify_all();
      throw;
    }
    ended_.notify_all();
  }

 private:
  std::atomic<int64_t> ended_ = 0;
};

// Tasks shrink as threads grow, but only exact sums are split, so results do not depend on the number of threads.
class Workers {
 public:
  Workers(int threads, std::atomic<int64_t>& task_count) : pool_(threads), gemms_(threads), task_count_(task_count) {}

  int threads() const { return pool_.threads(); }

  void use_workspace(const Tensor& workspace) { workspace_ = workspace; }
  // A kernel first takes the memory that its tasks share from here.
  Carver workspace() const {
    expect(static_cast<bool>(workspace_), "a kernel needs a workspace, and was given none");
    return Carver(workspace_);
  }

  // Calls the task for each index below `count`.
  void for_each(int64_t count, FunctionRef<void(int64_t index)> task);
  // The same, and the threads share out what is left of the workspace.
  void for_each_with_workspace(const Carver& workspace, int64_t count, FunctionRef<void(int64_t index, Worker&)> task);
  void for_rows(const Tensor& shape, FunctionRef<void(int64_t row)> task);
  // For work on single elements. Long rows are cut up too.
  void for_runs(const Tensor& shape, FunctionRef<void(int64_t row, int64_t first_column, int64_t count)> task);
  // For sums down the rows.
  void for_column_bands(const Tensor& shape, FunctionRef<void(int64_t first_column, int64_t count)> task);

  // The elements in a task: a power of two that gives each thread two tasks, if those are worth waking it.
  int64_t grain_for(int64_t elements) const;

  static constexpr int64_t widest_band = 256;

 private:
  ThreadPool pool_;
  std::vector<Gemm> gemms_;
  Tensor workspace_;
  std::atomic<int64_t>& task_count_;
};

}  // namespace shardwise
