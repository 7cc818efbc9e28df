// Launching a kernel, dealing a tensor out to its threads, and combining their values.
#pragma once

#include <algorithm>
#include <bit>
#include <cstdint>
#include <stdexcept>

#include "runtime/cuda/calls.h"
#include "runtime/cuda/kernels/hardware.cuh"
#include "runtime/cuda/kernels/kernels.h"

namespace shardwise::cuda {

constexpr int warp_size = 32;
constexpr unsigned whole_warp = 0xffffffff;
constexpr int block_size = 256;
// A thread takes this many neighbours at once: 128 bits of a 16-bit type.
constexpr int pack_size = 8;

struct Grid {
  dim3 blocks;
  dim3 threads;
  size_t shared_bytes = 0;
};

inline unsigned block_count(int64_t count) {
  if (count > INT32_MAX) throw std::length_error("a kernel needs more blocks than a grid has");
  return static_cast<unsigned>(count);
}

// An empty grid launches nothing.
template <class... Parameters>
void launch(const Queue& queue, const char* name, void (*kernel)(Parameters...), const Grid& grid,
            const std::type_identity_t<Parameters>&... arguments) {
  if (grid.blocks.x == 0 || grid.blocks.y == 0 || grid.blocks.z == 0) return;
  if (grid.shared_bytes > 48 << 10) {
    check(cudaFuncSetAttribute(reinterpret_cast<const void*>(kernel), cudaFuncAttributeMaxDynamicSharedMemorySize,
                               static_cast<int>(grid.shared_bytes)),
          name);
  }
  start_kernel(name, kernel, grid.blocks, grid.threads, grid.shared_bytes, queue.stream, arguments...);
  check(cudaGetLastError(), name);
}

// One thread for each pack of a matrix. Narrow rows share a block.
inline Grid pack_grid(const Tensor& shape) {
  const int64_t packs = divide_up(shape.columns, pack_size);
  const auto across = std::bit_ceil(static_cast<unsigned>(std::clamp<int64_t>(packs, 1, warp_size)));
  const auto down = static_cast<unsigned>(shape.rows == 1 ? 1 : block_size / across);
  const unsigned wide = shape.rows == 1 && packs > warp_size ? block_size : across;
  return {block_count(divide_up(packs, wide) * divide_up(shape.rows, down)), {wide, down}};
}

// This thread's pack in a pack_grid, if it has one.
struct Place {
  template <class Shape>
  __device__ explicit Place(const Shape& shape) {
    const int shift = __ffs(static_cast<int>(blockDim.x * pack_size)) - 1;
    const auto blocks_across = static_cast<unsigned>(((shape.columns - 1) >> shift) + 1);
    row = static_cast<int64_t>(blockIdx.x / blocks_across) * blockDim.y + threadIdx.y;
    column = (static_cast<int64_t>(blockIdx.x % blocks_across) << shift) + threadIdx.x * pack_size;
    inside = row < shape.rows && column < shape.columns;
  }

  int64_t row;
  int64_t column;
  bool inside;
};

// One warp for each row.
constexpr int rows_per_block = 4;
inline Grid warp_grid(int64_t rows) {
  return {block_count(divide_up(rows, rows_per_block)), {warp_size, rows_per_block}};
}
__device__ inline int64_t warp_row() { return static_cast<int64_t>(blockIdx.x) * rows_per_block + threadIdx.y; }

// body(column) for this thread's packs of a row that `threads` share.
template <class Body>
__device__ void for_packs(int64_t columns, int threads, const Body& body) {
  for (int64_t column = threadIdx.x * pack_size; column < columns; column += threads * pack_size) body(column);
}

struct Plus {
  template <class Value>
  __device__ Value operator()(Value left, Value right) const {
    return left + right;
  }
};
struct Larger {
  __device__ float operator()(float left, float right) const { return fmaxf(left, right); }
};

// Every lane gets the result of its group of `lanes` neighbours.
template <int lanes = warp_size, class Value, class Combine = Plus>
__device__ Value across_lanes(Value value, Combine combine = {}) {
#pragma unroll
  for (int distance = lanes / 2; distance > 0; distance /= 2) {
    value = combine(value, __shfl_xor_sync(whole_warp, value, distance));
  }
  return value;
}

// Every thread gets the result of a block of whole warps along x. `slots` is shared, and serves one call.
template <class Value, class Combine = Plus>
__device__ Value across_block(Value value, Value (&slots)[warp_size], Combine combine = {}) {
  value = across_lanes(value, combine);
  if (threadIdx.x % warp_size == 0) slots[threadIdx.x / warp_size] = value;
  __syncthreads();
  value = slots[0];
  for (unsigned warp = 1; warp < blockDim.x / warp_size; ++warp) value = combine(value, slots[warp]);
  return value;
}

}  // namespace shardwise::cuda
