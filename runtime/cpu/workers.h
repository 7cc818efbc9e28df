// The threads behind one stream's kernels, each with its primitives and its part of the workspace.
#pragma once

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstdint>
#include <vector>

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

  // Calls task(index) for each index below `count`.
  template <class Task>
  void for_each(int64_t count, const Task& task) {
    task_count_ += count;
    pool_.run(count, [&](int64_t index, int /*worker*/) { task(index); });
  }

  // Calls task(index, worker). The threads share out what is left of the workspace.
  template <class Task>
  void for_each_with_workspace(const Carver& workspace, int64_t count, const Task& task) {
    const int64_t first = round_up(workspace.used(), alignment_bytes);
    const int64_t each = (workspace_.bytes() - first) / threads() / alignment_bytes * alignment_bytes;
    task_count_ += count;
    pool_.run(count, [&](int64_t index, int thread) {
      Worker worker{gemms_[thread],
                    Carver(Tensor::dense(workspace_.data + first + thread * each, DType::byte, 1, each))};
      task(index, worker);
    });
  }

  // Calls task(row) for each row.
  template <class Task>
  void for_rows(const Tensor& shape, const Task& task) {
    const int64_t rows_per_task = divide_up(grain_for(shape.elements()), std::max<int64_t>(1, shape.columns));
    for_each(divide_up(shape.rows, rows_per_task), [&](int64_t index) {
      const int64_t end = std::min(shape.rows, (index + 1) * rows_per_task);
      for (int64_t row = index * rows_per_task; row < end; ++row) task(row);
    });
  }

  // Calls task(row, first column, count), for work on single elements. Long rows are cut up too.
  template <class Task>
  void for_runs(const Tensor& shape, const Task& task) {
    const int64_t grain = grain_for(shape.elements());
    const int64_t runs = divide_up(shape.columns, grain);
    if (runs == 1) return for_rows(shape, [&](int64_t row) { task(row, 0, shape.columns); });
    for_each(shape.rows * runs, [&](int64_t index) {
      const int64_t first = index % runs * grain;
      task(index / runs, first, std::min(grain, shape.columns - first));
    });
  }

  // Calls task(first column, count), for sums down the rows.
  template <class Task>
  void for_column_bands(const Tensor& shape, const Task& task) {
    const int64_t band = std::clamp<int64_t>(shape.columns / threads() / 16 * 16, 16, widest_band);
    for_each(divide_up(shape.columns, band),
             [&](int64_t index) { task(index * band, std::min(band, shape.columns - index * band)); });
  }

  // The elements in a task: a power of two that gives each thread two tasks, if those are worth waking it.
  int64_t grain_for(int64_t elements) const {
    const auto share = static_cast<uint64_t>(elements / threads() / 2);
    return std::clamp<int64_t>(static_cast<int64_t>(std::bit_floor(share)), 1 << 13, 1 << 15);
  }

  static constexpr int64_t widest_band = 256;

 private:
  ThreadPool pool_;
  std::vector<Gemm> gemms_;
  Tensor workspace_;
  std::atomic<int64_t>& task_count_;
};

}  // namespace shardwise
