// Sums down the rows of a matrix in an order that its shape fixes: blocks sum runs of rows, and a second kernel
// adds up the runs.
#pragma once

#include "runtime/cuda/kernels/packs.cuh"

namespace shardwise::cuda {

constexpr int band_columns = warp_size * pack_size;
constexpr int band_warps = 4;

template <int count>
struct ColumnTargets {
  float* sums[count];  // null for a sum that is not wanted
};

template <int count>
struct BandSums {
  float sums[band_warps][count][pack_size][warp_size];
};

// terms(row, column, packs) adds a row's terms to `count` packs. Sum s of run r goes to row s * runs + r of
// `partials`.
template <int count, class Terms>
__global__ void __launch_bounds__(band_warps* warp_size)
    sum_runs_kernel(Matrix<float> partials, Terms terms, int64_t rows, int64_t run) {
  auto& shared = shared_memory<BandSums<count>>().sums;
  const int64_t column = static_cast<int64_t>(blockIdx.x) * band_columns + threadIdx.x * pack_size;
  const int64_t end = std::min(rows, (blockIdx.y + 1) * run);
  Pack sums[count] = {};
  if (column < partials.columns) {
    for (int64_t row = blockIdx.y * run + threadIdx.y; row < end; row += band_warps) terms(row, column, sums);
    each<count>([&](int s) { each([&](int i) { shared[threadIdx.y][s][i][threadIdx.x] = sums[s][i]; }); });
  }
  __syncthreads();
  if (threadIdx.y != 0 || column >= partials.columns) return;
  each<count>([&](int s) {
    for (int warp = 1; warp < band_warps; ++warp) each([&](int i) { sums[s][i] += shared[warp][s][i][threadIdx.x]; });
    partials.store(s * gridDim.y + blockIdx.y, column, sums[s]);
  });
}

template <int count>
__global__ void add_runs_kernel(ColumnTargets<count> targets, Matrix<float> partials) {
  const int64_t column = static_cast<int64_t>(blockIdx.x) * blockDim.x + threadIdx.x;
  if (column >= partials.columns) return;
  const int64_t runs = partials.rows / count;
  each<count>([&](int s) {
    float sum = 0;
    for (int64_t run = 0; run < runs; ++run) sum += partials(s * runs + run, column);
    if (targets.sums[s] != nullptr) targets.sums[s][column] += sum;
  });
}

// Adds the sums over `shape`'s rows to the targets.
template <int count, class Terms>
void add_down_columns(const Queue& queue, const char* name, const ColumnTargets<count>& targets, const Tensor& shape,
                      const Terms& terms) {
  if (shape.elements() == 0) return;
  const int64_t stride = round_up(shape.columns, pack_size);
  const int64_t room = queue.scratch.bytes() / (count * stride * size_of(DType::fp32));
  if (room == 0) throw std::length_error("a sum down columns does not fit its workspace");
  const int64_t run = divide_up(shape.rows, std::min({divide_up(shape.rows, 32), int64_t{128}, room}));
  const int64_t runs = divide_up(shape.rows, run);
  const Tensor partials{queue.scratch.data, DType::fp32, count * runs, shape.columns, stride};
  launch(queue, name, sum_runs_kernel<count, Terms>,
         {{block_count(divide_up(shape.columns, band_columns)), block_count(runs)},
          {warp_size, band_warps},
          sizeof(BandSums<count>)},
         partials, terms, shape.rows, run);
  launch(queue, name, add_runs_kernel<count>, {block_count(divide_up(shape.columns, 64)), 64}, targets, partials);
}

}  // namespace shardwise::cuda
