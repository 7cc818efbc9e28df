// The matrix multiplications of many experts in one launch. The host does not know their rows, so each expert gets the
// same number of blocks, which loop over its tiles. 16-bit matrices with aligned rows take the tensor cores.
#include "runtime/cuda/kernels/flash/tiles.cuh"

namespace shardwise::cuda {
namespace {

template <class Element>
__device__ Window<Element> rows_of(const Matrix<Element>& matrix, int64_t first, int64_t count) {
  return {matrix ? &matrix(first) : nullptr, static_cast<int>(matrix.stride), static_cast<int>(count),
          static_cast<int>(matrix.columns)};
}

template <class Out, class In>
struct GroupedOperands {
  Matrix<Out> out, added;
  Matrix<In> a, b;
  const int32_t* offsets;
  int64_t stacked_rows;  // of each matrix in a stack
  bool transpose_a, transpose_b;
  float scale;
};

// The multiplication of this block's group.
template <class Out, class In>
struct GroupProduct {
  __device__ explicit GroupProduct(const GroupedOperands<Out, In>& all) {
    const int64_t first = all.offsets[blockIdx.z];
    const int64_t count = all.offsets[blockIdx.z + 1] - first;
    const int64_t stacked = blockIdx.z * all.stacked_rows;
    a = rows_of(all.a, first, count);
    b = all.transpose_a ? rows_of(all.b, first, count) : rows_of(all.b, stacked, all.stacked_rows);
    out = all.transpose_a ? rows_of(all.out, stacked, all.stacked_rows) : rows_of(all.out, first, count);
    added = all.transpose_a ? rows_of(all.added, stacked, all.stacked_rows) : rows_of(all.added, first, count);
    depth = all.transpose_a ? a.rows : a.columns;
  }

  __device__ float finished(float sum, float scale, int row, int column) const {
    const bool adds = added.data != nullptr && row < out.rows && column < out.columns;
    return scale * sum + (adds ? widened(*added.at(row, column)) : 0);
  }

  Window<Out> out, added;
  Window<In> a, b;
  int depth;
};

constexpr int grouped_rows = 64;  // of a tile of the output
constexpr int grouped_columns = 128;
constexpr int grouped_depth = 32;

// Two stages, so that one is fetched while the other is multiplied. Each factor lies as it is stored.
template <class Element, bool transpose_a, bool transpose_b>
struct GroupedTiles {
  using Left = std::conditional_t<transpose_a, Tile<Element, grouped_depth, grouped_rows>,
                                  Tile<Element, grouped_rows, grouped_depth>>;
  using Right = std::conditional_t<transpose_b, Tile<Element, grouped_columns, grouped_depth>,
                                   Tile<Element, grouped_depth, grouped_columns>>;
  using Sums = Fragments<grouped_rows / 2, grouped_columns / 2>;  // of each of the four warps

  __device__ __forceinline__ void fetch(int stage, const Window<Element>& a, const Window<Element>& b, int row,
                                        int column, int first) {
    left[stage].fetch(Left::share_of(transpose_a ? a.from(first, row) : a.from(row, first)));
    right[stage].fetch(Right::share_of(transpose_b ? b.from(column, first) : b.from(first, column)));
  }

  __device__ __forceinline__ void multiply_into(Sums& sums, int stage, int row, int column) const {
    const int low = lane() % 8;
    const int second = lane() & 8;
    const int high = 8 * (lane() / 16);
    each<grouped_depth / 16>([&](int k) {
      uint32_t words[Sums::height][4];
      each<Sums::height>([&](int m) {
        load_matrices<transpose_a>(words[m], transpose_a
                                                 ? &left[stage].values[16 * k + high + low][row + 16 * m + second]
                                                 : &left[stage].values[row + 16 * m + second + low][16 * k + high]);
      });
      each<grouped_columns / 32>([&](int n) {
        sums.template multiply<Element, !transpose_b>(
            words, n,
            transpose_b ? &right[stage].values[column + 16 * n + high + low][16 * k + second]
                        : &right[stage].values[16 * k + second + low][column + 16 * n + high]);
      });
    });
  }

  Left left[2];
  Right right[2];
};

template <class Out, class In, bool transpose_a, bool transpose_b>
__global__ void __launch_bounds__(tile_threads, 2) grouped_matmul_kernel(GroupedOperands<Out, In> all) {
  if (!has_tensor_cores<In>) __trap();
  using Tiles = GroupedTiles<In, transpose_a, transpose_b>;
  Tiles& tiles = shared_memory<Tiles>();
  const GroupProduct<Out, In> group(all);
  const int column = static_cast<int>(blockIdx.x) * grouped_columns;
  const int own_row = warp() / 2 * (grouped_rows / 2);
  const int own_column = warp() % 2 * (grouped_columns / 2);
  for (int row = static_cast<int>(blockIdx.y) * grouped_rows; row < group.out.rows;
       row += static_cast<int>(gridDim.y) * grouped_rows) {
    const bool has_work = row + own_row < group.out.rows && column + own_column < group.out.columns;
    typename Tiles::Sums sums;
    if (group.depth > 0) tiles.fetch(0, group.a, group.b, row, column, 0);
    for (int first = 0, stage = 0; first < group.depth; first += grouped_depth, stage = 1 - stage) {
      await_copies();
      __syncthreads();
      if (first + grouped_depth < group.depth)
        tiles.fetch(1 - stage, group.a, group.b, row, column, first + grouped_depth);
      if (has_work) tiles.multiply_into(sums, stage, own_row, own_column);
    }
    sums.for_each([&](float& sum, int band, int offset) {
      sum =
          group.finished(sum, all.scale, row + own_row + lane_row(band), column + own_column + lane_column() + offset);
    });
    const Window<Out> own = group.out.from(row + own_row, column + own_column);
    if constexpr (std::is_same_v<Out, float>) {
      sums.store_floats(own);
    } else {
      sums.store(own);
    }
    __syncthreads();
  }
}

// For any type, shape and alignment. Each thread has 4 x 4 sums of a square tile.
constexpr int slow_depth = 16;
constexpr int slow_threads_across = grouped_rows / 4;
using SlowTiles = float[2][slow_depth][grouped_rows + 1];

// The part of a factor from `outer` on, which is a row or a column of the output, and from depth `first` on.
template <class In>
__device__ void fetch_slowly(float (&to)[slow_depth][grouped_rows + 1], const Window<In>& factor, bool is_depth_first,
                             int outer, int first) {
  for (int index = static_cast<int>(threadIdx.x); index < slow_depth * grouped_rows; index += block_size) {
    const int k = is_depth_first ? index / grouped_rows : index % slow_depth;
    const int i = is_depth_first ? index % grouped_rows : index / slow_depth;
    const int row = is_depth_first ? first + k : outer + i;
    const int column = is_depth_first ? outer + i : first + k;
    to[k][i] = row < factor.rows && column < factor.columns ? widened(*factor.at(row, column)) : 0;
  }
}

template <class Out, class In>
__global__ void __launch_bounds__(block_size, 2) slow_grouped_matmul_kernel(GroupedOperands<Out, In> all) {
  SlowTiles& tiles = shared_memory<SlowTiles>();
  const GroupProduct<Out, In> group(all);
  const int column = static_cast<int>(blockIdx.x) * grouped_rows;
  const int own_row = static_cast<int>(threadIdx.x) / slow_threads_across * 4;
  const int own_column = static_cast<int>(threadIdx.x) % slow_threads_across * 4;
  for (int row = static_cast<int>(blockIdx.y) * grouped_rows; row < group.out.rows;
       row += static_cast<int>(gridDim.y) * grouped_rows) {
    const bool has_work = row + own_row < group.out.rows && column + own_column < group.out.columns;
    float sums[16] = {};
    for (int first = 0; first < group.depth; first += slow_depth) {
      fetch_slowly(tiles[0], group.a, all.transpose_a, row, first);
      fetch_slowly(tiles[1], group.b, !all.transpose_b, column, first);
      __syncthreads();
      for (int k = 0; has_work && k < slow_depth; ++k) {
        each<16>(
            [&](int i) { sums[i] = fmaf(tiles[0][k][own_row + i / 4], tiles[1][k][own_column + i % 4], sums[i]); });
      }
      __syncthreads();
    }
    each<16>([&](int i) {
      const int r = row + own_row + i / 4;
      const int c = column + own_column + i % 4;
      if (r < group.out.rows && c < group.out.columns)
        assign(*group.out.at(r, c), group.finished(sums[i], all.scale, r, c));
    });
  }
}

// An expert gets enough blocks for twice the mean load.
Grid grouped_grid(const Tensor& out, int64_t groups, bool stacks_out, int columns, int threads, size_t shared_bytes) {
  const int64_t tiles = divide_up(divide_up(out.rows, groups), grouped_rows);
  const int64_t down = stacks_out ? std::min<int64_t>(tiles, UINT16_MAX) : std::min<int64_t>(2 * tiles, 32);
  return {{block_count(divide_up(out.columns, columns)), block_count(down), block_count(groups)},
          block_count(threads),
          shared_bytes};
}

template <bool transpose_a, bool transpose_b, class Out, class In>
void launch_on_tensor_cores(const Queue& queue, const GroupedOperands<Out, In>& all, const Tensor& out,
                            int64_t groups) {
  launch(queue, "grouped matrix multiplication", grouped_matmul_kernel<Out, In, transpose_a, transpose_b>,
         grouped_grid(out, groups, transpose_a, grouped_columns, tile_threads,
                      sizeof(GroupedTiles<In, transpose_a, transpose_b>)),
         all);
}

// The tensor cores take a weight's gradient in fp32, and the two other products in the model's type.
template <class Out, class In>
void launch_grouped(const Queue& queue, const GroupedOperands<Out, In>& all, const Tensor& out, int64_t groups,
                    bool is_aligned) {
  if constexpr (sizeof(In) == 2 && sizeof(Out) == 4) {
    if (is_aligned && all.transpose_a) return launch_on_tensor_cores<true, false>(queue, all, out, groups);
  } else if constexpr (sizeof(In) == 2) {
    if (is_aligned && all.transpose_b) return launch_on_tensor_cores<false, true>(queue, all, out, groups);
    if (is_aligned && !all.transpose_a) return launch_on_tensor_cores<false, false>(queue, all, out, groups);
  }
  launch(queue, "slow grouped matrix multiplication", slow_grouped_matmul_kernel<Out, In>,
         grouped_grid(out, groups, all.transpose_a, grouped_rows, block_size, sizeof(SlowTiles)), all);
}

}  // namespace

void CudaExpertKernels::grouped_matmul(const Tensor& out, const Tensor& a, const Tensor& b, const Tensor& offsets,
                                       const MatmulOptions& product) {
  const int64_t stacked_rows = check_grouped_matmul(out, a, b, offsets, product);
  const auto takes = [](const Tensor& tensor) { return tensor.columns % pack_size == 0 && has_aligned_rows(tensor); };
  const bool is_aligned = takes(out) && takes(a) && takes(b) && (a.type == DType::fp16 || queue_.architecture >= 80);
  with_type(a.type, [&]<class In>(In) {
    const auto start = [&]<class Out>(Out) {
      const GroupedOperands<Out, In> all{out,
                                         product.accumulate ? out : product.residual,
                                         a,
                                         b,
                                         offsets.row<const int32_t>(),
                                         stacked_rows,
                                         product.transpose_a,
                                         product.transpose_b,
                                         product.scale};
      launch_grouped(queue_, all, out, offsets.rows - 1, is_aligned);
    };
    out.type == DType::fp32 ? start(float{}) : start(In{});
  });
}

}  // namespace shardwise::cuda
