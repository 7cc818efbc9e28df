// Tiles of 16-bit matrices in shared memory, and a warp's products on the tensor cores.
#pragma once

#include "runtime/cuda/kernels/packs.cuh"

namespace shardwise::cuda {

constexpr int tile_warps = 4;
constexpr int tile_threads = tile_warps * warp_size;
constexpr int warp_rows = 16;
constexpr int tile_rows = tile_warps * warp_rows;

__device__ inline int lane() { return static_cast<int>(threadIdx.x % warp_size); }
__device__ inline int first_warp_row() { return static_cast<int>(threadIdx.x / warp_size) * warp_rows; }

// Rows are padded by 16 bytes, which puts the eight rows of one ldmatrix in different banks.
template <class Element, int rows, int columns>
struct alignas(16) Tile {
  // The whole block starts copying from (row, column) on. Rows from `present` on become zeros; the first is there.
  __device__ void fetch(const Matrix<Element>& from, int64_t row, int column, int present) {
    constexpr int packs = columns / pack_size;
    const int c = static_cast<int>(threadIdx.x % packs) * pack_size;
    each<rows * packs / tile_threads>([&](int round) {
      const int r = static_cast<int>(threadIdx.x / packs) + round * (tile_threads / packs);
      copy_async(&values[r][c], &from(row + (r < present ? r : 0), column + c), r < present);
    });
  }

  Element values[rows][columns + pack_size];
};

// A warp's 16 rows of an fp32 matrix. Each lane holds two neighbours in every 8 columns, of two rows.
template <int columns>
struct Fragments {
  // Counted in the block's tile.
  __device__ static int row(int half) { return first_warp_row() + lane() / 4 + 8 * half; }

  // body(value, half, column), for this lane's elements.
  template <class Body>
  __device__ __forceinline__ void for_each(const Body& body) {
    for_each_with(*this, [&](float& value, float& /*same*/, int half, int column) { body(value, half, column); });
  }
  // body(value, other's value, half, column)
  template <class Body>
  __device__ __forceinline__ void for_each_with(Fragments& other, const Body& body) {
    each<columns / 8>([&](int n) {
      each<4>([&](int e) { body(values[n][e], other.values[n][e], e / 2, 8 * n + 2 * (lane() % 4) + e % 2); });
    });
  }

  // += this warp's rows of a, times b transposed.
  template <class Element, int depth>
  __device__ __forceinline__ void add_product(const Tile<Element, tile_rows, depth>& a,
                                              const Tile<Element, columns, depth>& b) {
    each<depth / 16>([&](int k) {
      uint32_t left[4];
      load_matrices<false>(left, &a.values[first_warp_row() + lane() % 16][16 * k + 8 * (lane() / 16)]);
      each<columns / 16>([&](int n) {
        uint32_t right[4];
        load_matrices<false>(right, &b.values[16 * n + lane() % 8 + 8 * (lane() / 16)][16 * k + (lane() & 8)]);
        multiply_fragments<Element>(values[2 * n], left, right[0], right[1]);
        multiply_fragments<Element>(values[2 * n + 1], left, right[2], right[3]);
      });
    });
  }

  // += a, rounded to b's type, times b. Two neighbouring fragments of a result are one of a left factor.
  template <class Element, int depth>
  __device__ __forceinline__ void add_product(const Fragments<depth>& a, const Tile<Element, depth, columns>& b) {
    each<depth / 16>([&](int k) {
      uint32_t left[4];
      each<4>([&](int e) {
        const float(&source)[4] = a.values[2 * k + e / 2];
        left[e] = paired<Element>(source[2 * (e % 2)], source[2 * (e % 2) + 1]);
      });
      each<columns / 16>([&](int n) {
        uint32_t right[4];
        load_matrices<true>(right, &b.values[16 * k + lane() % 16][16 * n + 8 * (lane() / 16)]);
        multiply_fragments<Element>(values[2 * n], left, right[0], right[1]);
        multiply_fragments<Element>(values[2 * n + 1], left, right[2], right[3]);
      });
    });
  }

  // To the tile that starts at (first_row, column), of which `present` rows exist.
  template <class Element>
  __device__ __forceinline__ void store(const Matrix<Element>& to, int64_t first_row, int column, int present) const {
    each<2>([&](int half) {
      if (row(half) >= present) return;
      auto* pairs = reinterpret_cast<uint32_t*>(&to(first_row + row(half), column)) + lane() % 4;
      each<columns / 8>([&](int n) { pairs[4 * n] = paired<Element>(values[n][2 * half], values[n][2 * half + 1]); });
    });
  }

  float values[columns / 8][4] = {};
};

}  // namespace shardwise::cuda
