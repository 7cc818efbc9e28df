// A warp's matrix multiplications on the tensor cores. The left factor stays with the warp for a whole kernel, mostly
// in registers. The right factor streams through shared memory, a tile at a time.
#pragma once

#include <array>

#include "runtime/cuda/kernels/packs.cuh"

namespace shardwise::cuda {

constexpr int tile_warps = 4;
constexpr int tile_threads = tile_warps * warp_size;

__device__ inline int lane() { return static_cast<int>(threadIdx.x % warp_size); }
__device__ inline int warp() { return static_cast<int>(threadIdx.x / warp_size); }

// In every 8 x 8 square of a warp's matrix, a lane holds two neighbours of one row. A band is a row of such squares.
__device__ inline int lane_row(int band) { return 8 * band + lane() / 4; }
__device__ inline int lane_column() { return 2 * (lane() % 4); }

__device__ inline void store_pair(float* to, float first, float second) {
  *reinterpret_cast<uint64_t*>(to) = __float_as_uint(first) | static_cast<uint64_t>(__float_as_uint(second)) << 32;
}

// Part of a matrix in device memory. A tile may reach beyond it, and then reads zeros and writes nothing.
template <class Element>
struct Window {
  __device__ Element* at(int row, int column) const { return data + int64_t{row} * stride + column; }
  __device__ Window from(int row, int column) const { return {at(row, column), stride, rows - row, columns - column}; }

  // This lane's two elements of a square. Only has_pair() is for elements of any size.
  __device__ bool has_pair(int band, int square) const { return lane_row(band) < rows && 8 * square < columns; }
  __device__ uint32_t& pair(int band, int square) const {
    return *reinterpret_cast<uint32_t*>(at(lane_row(band), lane_column()) + 8 * square);
  }
  __device__ uint32_t load_pair(int band, int square) const { return has_pair(band, square) ? pair(band, square) : 0; }

  Element* data;
  int stride, rows, columns;  // the last is a multiple of 8
};

// Rows are padded by 16 bytes, which puts the eight rows of one ldmatrix in different banks. Unlike a swizzle, that
// leaves every address a constant offset from one register.
template <class Element, int rows, int columns>
struct alignas(16) Tile {
  static constexpr int across = columns % 64 == 0 ? 8 : 4;  // threads that copy one row
  static constexpr int down = tile_threads / across;
  static_assert(rows % down == 0);

  // A window, from the first pack on that this thread copies.
  __device__ static Window<Element> share_of(const Window<Element>& whole) {
    return whole.from(static_cast<int>(threadIdx.x / across), static_cast<int>(threadIdx.x % across) * pack_size);
  }

  // The whole block starts the copy, each thread with its share_of() the source.
  __device__ __forceinline__ void fetch(const Window<Element>& share) {
    Element* to = &values[threadIdx.x / across][threadIdx.x % across * pack_size];
    each<rows / down>([&](int i) {
      each<columns / (across * pack_size)>([&](int j) {
        const int column = j * across * pack_size;
        copy_async(to + i * down * (columns + pack_size) + column, share.at(i * down, 0) + column,
                   i * down < share.rows && column < share.columns);
      });
    });
  }

  Element values[rows][columns + pack_size];
};

// A warp's `rows` x `depth` left factor, as mma takes it. The first `held` columns are in registers, and the rest in
// shared memory, where each thread has its own words.
template <class Element, int rows, int depth, int held>
struct LeftFactor {
  static constexpr int height = rows / 16;  // in mma tiles
  using Overflow = std::array<uint4, (depth - held) / 16 * height * tile_threads>;

  // With `swapped`, the factor's two mma tiles change places.
  __device__ __forceinline__ LeftFactor(Overflow& its_overflow, const Window<Element>& from, bool swapped = false)
      : overflow(its_overflow.data()) {
    each<height>([&](int m) {
      const Window<Element> tile = from.from(16 * (swapped ? 1 - m : m), 0);
      each<depth / 16>([&](int k) {
        uint32_t words[4];
        each<4>([&](int e) { words[e] = tile.load_pair(e % 2, 2 * k + e / 2); });
        if (k < held / 16) {
          each<4>([&](int e) { registers[k][m][e] = words[e]; });
        } else {
          stored(k, m) = {words[0], words[1], words[2], words[3]};
        }
      });
    });
  }

  __device__ __forceinline__ void get(uint32_t (&words)[4], int k, int m) const {
    if (k < held / 16) return each<4>([&](int e) { words[e] = registers[k][m][e]; });
    const uint4 all = stored(k, m);
    words[0] = all.x, words[1] = all.y, words[2] = all.z, words[3] = all.w;
  }
  __device__ uint4& stored(int k, int m) const {
    return overflow[((k - held / 16) * height + m) * tile_threads + threadIdx.x];
  }

  uint32_t registers[held / 16][height][4];
  uint4* overflow;
};

// A warp's `rows` x `columns` matrix of fp32 sums. Each ldmatrix of a right factor feeds rows / 8 mma instructions.
template <int rows, int columns>
struct Fragments {
  static constexpr int height = rows / 16;
  static constexpr int bands = rows / 8;

  // body(value, band, column), for this lane's elements. Columns count from lane_column(), and so are constants.
  template <class Body>
  __device__ __forceinline__ void for_each(const Body& body) {
    for_each_with(*this, [&](float& value, float& /*same*/, int band, int column) { body(value, band, column); });
  }
  // body(value, other's value, band, column)
  template <class Body>
  __device__ __forceinline__ void for_each_with(Fragments& other, const Body& body) {
    each<columns / 8>([&](int n) {
      each<4 * height>(
          [&](int i) { body(values[i / 4][n][i % 4], other.values[i / 4][n][i % 4], i / 2, 8 * n + i % 2); });
    });
  }

  // += a times the transpose of b's rows from `first_row` on.
  template <class Element, int depth, int held, int tile_rows>
  __device__ __forceinline__ void add_product(const LeftFactor<Element, rows, depth, held>& a,
                                              const Tile<Element, tile_rows, depth>& b, int first_row) {
    const Element* own = &b.values[first_row + lane() % 8 + 8 * (lane() / 16)][lane() & 8];
    each<depth / 16>([&](int k) {
      uint32_t left[height][4];
      each<height>([&](int m) { a.get(left[m], k, m); });
      each<columns / 16>([&](int n) {
        multiply<Element, /*transposed=*/false>(left, n, own + 16 * n * (depth + pack_size) + 16 * k);
      });
    });
  }

  // += a, rounded to b's type, times the part of b from (first_row, first_column) on. Two neighbouring fragments of a
  // result are one of a left factor.
  template <class Element, int depth, int tile_rows, int tile_columns>
  __device__ __forceinline__ void add_product(const Fragments<rows, depth>& a,
                                              const Tile<Element, tile_rows, tile_columns>& b, int first_row,
                                              int first_column = 0) {
    const Element* own = &b.values[first_row + lane() % 16][first_column + 8 * (lane() / 16)];
    each<depth / 16>([&](int k) {
      uint32_t left[height][4];
      each<4 * height>([&](int i) {
        const float(&source)[4] = a.values[i / 4][2 * k + i % 4 / 2];
        left[i / 4][i % 4] = paired<Element>(source[2 * (i % 2)], source[2 * (i % 2) + 1]);
      });
      each<columns / 16>([&](int n) {
        if (n % 2 == 0) limit_lookahead();
        multiply<Element, /*transposed=*/true>(left, n, own + 16 * k * (tile_columns + pack_size) + 16 * n);
      });
    });
  }

  template <class Element>
  __device__ __forceinline__ void store(const Window<Element>& to) const {
    each<bands>([&](int band) {
      each<columns / 8>([&](int n) {
        const float(&source)[4] = values[band / 2][n];
        if (to.has_pair(band, n))
          to.pair(band, n) = paired<Element>(source[2 * (band % 2)], source[2 * (band % 2) + 1]);
      });
    });
  }

  // The same in fp32. `to` must be aligned for pairs.
  __device__ __forceinline__ void store_floats(const Window<float>& to) const {
    each<bands>([&](int band) {
      each<columns / 8>([&](int n) {
        const float(&source)[4] = values[band / 2][n];
        if (to.has_pair(band, n))
          store_pair(to.at(lane_row(band), 8 * n + lane_column()), source[2 * (band % 2)], source[2 * (band % 2) + 1]);
      });
    });
  }

  // Writes the sums down the first `count` columns, over the first `counted_rows` rows.
  __device__ __forceinline__ void store_column_sums(float* to, int counted_rows, int count) const {
    each<columns / 8>([&](int n) {
      float sums[2] = {};
      each<2 * bands>([&](int i) { sums[i % 2] += lane_row(i / 2) < counted_rows ? values[i / 4][n][i % 4] : 0; });
      each<2 * 3>([&](int i) { sums[i % 2] += __shfl_xor_sync(whole_warp, sums[i % 2], 4 << i / 2); });
      if (lane() < 4 && 8 * n < count) store_pair(to + 8 * n + lane_column(), sums[0], sums[1]);
    });
  }

  // Adds to columns 16n to 16n + 15. `row` is this lane's row of the 16 x 16 right factor, for ldmatrix.
  template <class Element, bool transposed>
  __device__ __forceinline__ void multiply(const uint32_t (&left)[height][4], int n, const Element* row) {
    uint32_t right[4];
    load_matrices<transposed>(right, row);
    each<height>([&](int m) {
      multiply_fragments<Element>(values[m][2 * n], left[m], right[0], right[1]);
      multiply_fragments<Element>(values[m][2 * n + 1], left[m], right[2], right[3]);
    });
  }

  float values[height][columns / 8][4] = {};
};

// Shared memory through which a warp hands 16 x `columns` sums to another, lane by lane. A barrier must lie between
// send() and receive(), and another before the next send().
template <int columns>
struct alignas(16) Mailbox {
  using Values = float[columns / 8][4];

  __device__ __forceinline__ void send(const Values& values) {
    each<columns / 8>([&](int n) { words[n][lane()] = {values[n][0], values[n][1], values[n][2], values[n][3]}; });
  }
  __device__ __forceinline__ void receive(Values& values) const {
    each<columns / 8>([&](int n) {
      const float4 all = words[n][lane()];
      values[n][0] = all.x, values[n][1] = all.y, values[n][2] = all.z, values[n][3] = all.w;
    });
  }

  float4 words[columns / 8][warp_size];
};

}  // namespace shardwise::cuda
