#include "runtime/cpu/workers.h"

#include <algorithm>
#include <bit>

#include "runtime/numerics/elements.h"

namespace shardwise {

void Workers::for_each(int64_t count, FunctionRef<void(int64_t)> task) {
  task_count_ += count;
  pool_.run(count, [&](int64_t index, int /*worker*/) { task(index); });
}

void Workers::for_each_with_workspace(const Carver& workspace, int64_t count,
                                      FunctionRef<void(int64_t, Worker&)> task) {
  const int64_t first = round_up(workspace.used(), alignment_bytes);
  const int64_t each = (workspace_.bytes() - first) / threads() / alignment_bytes * alignment_bytes;
  task_count_ += count;
  pool_.run(count, [&](int64_t index, int thread) {
    Worker worker{gemms_[thread], Carver(Tensor::dense(workspace_.data + first + thread * each, DType::byte, 1, each))};
    task(index, worker);
  });
}

void Workers::for_rows(const Tensor& shape, FunctionRef<void(int64_t)> task) {
  const int64_t rows_per_task = divide_up(grain_for(shape.elements()), std::max<int64_t>(1, shape.columns));
  for_each(divide_up(shape.rows, rows_per_task), [&](int64_t index) {
    const int64_t end = std::min(shape.rows, (index + 1) * rows_per_task);
    for (int64_t row = index * rows_per_task; row < end; ++row) task(row);
  });
}

void Workers::for_runs(const Tensor& shape, FunctionRef<void(int64_t, int64_t, int64_t)> task) {
  const int64_t grain = grain_for(shape.elements());
  const int64_t runs = divide_up(shape.columns, grain);
  if (runs == 1) return for_rows(shape, [&](int64_t row) { task(row, 0, shape.columns); });
  for_each(shape.rows * runs, [&](int64_t index) {
    const int64_t first = index % runs * grain;
    task(index / runs, first, std::min(grain, shape.columns - first));
  });
}

void Workers::for_column_bands(const Tensor& shape, FunctionRef<void(int64_t, int64_t)> task) {
  const int64_t band = std::clamp<int64_t>(shape.columns / threads() / 16 * 16, 16, widest_band);
  for_each(divide_up(shape.columns, band),
           [&](int64_t index) { task(index * band, std::min(band, shape.columns - index * band)); });
}

int64_t Workers::grain_for(int64_t elements) const {
  const auto share = static_cast<uint64_t>(elements / threads() / 2);
  return std::clamp<int64_t>(static_cast<int64_t>(std::bit_floor(share)), 1 << 13, 1 << 15);
}

}  // namespace shardwise
