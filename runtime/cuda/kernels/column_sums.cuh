// Kernels that treat each pack of a matrix alike, and can sum their results down the columns on the way. That is how a
// bias gets its gradient without a pass of its own. The order of a sum follows from the shape alone: blocks sum runs of
// rows, and add_partial_sums() adds up the runs.
//
// A map is called as map(row, column, results). It does its work on one pack, and gives `count` packs to be summed.
#pragma once

#include <array>

#include "runtime/cuda/kernels/packs.cuh"

namespace shardwise::cuda {

constexpr int band_columns = warp_size * pack_size;
constexpr int band_warps = 4;

// Where each of a map's results is added. It is null for a sum that is not wanted.
template <int count>
using ColumnTargets = std::array<float*, count>;

struct MapShape {
  int64_t rows, columns;
};

template <int count, class Map>
__global__ void map_kernel(MapShape shape, Map map) {
  Pack results[count];
  if (const Place place(shape); place.inside) map(place.row, place.column, results);
}

template <int count>
struct BandSums {
  float sums[band_warps][count][pack_size][warp_size];
};

// Sum s of run r goes to row s * runs + r of `partials`.
template <int count, class Map>
__global__ void __launch_bounds__(band_warps* warp_size)
    sum_runs_kernel(Matrix<float> partials, Map map, int64_t rows, int64_t run) {
  auto& shared = shared_memory<BandSums<count>>().sums;
  const int64_t column = static_cast<int64_t>(blockIdx.x) * band_columns + threadIdx.x * pack_size;
  const int64_t end = std::min(rows, (blockIdx.y + 1) * run);
  Pack sums[count] = {};
  if (column < partials.columns) {
#pragma unroll 1
    for (int64_t row = blockIdx.y * run + threadIdx.y; row < end; row += band_warps) {
      Pack results[count];
      map(row, column, results);
      each<count>([&](int s) { sums[s] += results[s]; });
    }
    each<count>([&](int s) { each([&](int i) { shared[threadIdx.y][s][i][threadIdx.x] = sums[s][i]; }); });
  }
  __syncthreads();
  if (threadIdx.y != 0 || column >= partials.columns) return;
  each<count>([&](int s) {
    for (int warp = 1; warp < band_warps; ++warp) each([&](int i) { sums[s][i] += shared[warp][s][i][threadIdx.x]; });
    partials.store(s * gridDim.y + blockIdx.y, column, sums[s]);
  });
}

// The rows in each run of a sum with `bytes` of partial sums for a run. The runs are many, so that a narrow matrix too
// has enough loads under way, but long enough that their partial sums are a small share of the traffic.
inline int64_t run_length(const Queue& queue, int64_t rows, int64_t shortest, int64_t bytes) {
  constexpr int64_t most_runs = 1024;
  const int64_t room = queue.scratch.bytes() / bytes;
  if (room == 0) throw std::length_error("a sum down columns does not fit its workspace");
  return std::max(shortest, divide_up(rows, std::min(most_runs, room)));
}

// Maps each pack of `shape`, and adds the results' sums over the rows to the targets.
template <int count, class Map>
void add_down_columns(const Queue& queue, const char* name, const ColumnTargets<count>& targets, const Tensor& shape,
                      const Map& map) {
  if (shape.elements() == 0) return;
  const int64_t stride = round_up(shape.columns, pack_size);
  const int64_t run = run_length(queue, shape.rows, 32, count * stride * size_of(DType::fp32));
  const int64_t runs = divide_up(shape.rows, run);
  const Tensor partials{queue.scratch.data, DType::fp32, count * runs, shape.columns, stride};
  launch(queue, name, sum_runs_kernel<count, Map>,
         {{block_count(divide_up(shape.columns, band_columns)), block_count(runs)},
          {warp_size, band_warps},
          sizeof(BandSums<count>)},
         partials, map, shape.rows, run);
  std::array<PartialSums, count> all;
  for (int s = 0; s < count; ++s) all[s] = {targets[s], partials.row_range(s * runs, runs)};
  add_partial_sums(queue, all);
}

// Maps each pack of `shape`, and sums nothing.
template <int count = 1, class Map>
void map_packs(const Queue& queue, const char* name, const Tensor& shape, const Map& map) {
  launch(queue, name, map_kernel<count, Map>, pack_grid(shape), {shape.rows, shape.columns}, map);
}

// Either of the two. The optional `sums` have the columns of all the map's results side by side.
template <int count = 1, class Map>
void map_and_sum(const Queue& queue, const char* name, const Tensor& shape, const Map& map, const Tensor& sums) {
  if (!sums) return map_packs<count>(queue, name, shape, map);
  ColumnTargets<count> targets;
  for (int s = 0; s < count; ++s) targets[s] = sums.row<float>() + s * shape.columns;
  add_down_columns<count>(queue, name, targets, shape, map);
}

}  // namespace shardwise::cuda
