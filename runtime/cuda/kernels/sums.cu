// Sums of gradients and losses: down columns, across ranks' parts, and to one number.
#include "runtime/cuda/kernels/column_sums.cuh"

namespace shardwise::cuda {
namespace {

template <class Element>
struct PlainTerms {
  __device__ void operator()(int64_t row, int64_t column, Pack (&results)[1]) const {
    results[0] = matrix.load(row, column);
  }

  Matrix<Element> matrix;
};

struct PartialSumList {
  float* sums[most_partial_sums];
  Matrix<float> rows[most_partial_sums];
};

// A block takes 128 bytes of every row, and its threads share the rows out.
constexpr int strip_packs = 4;
constexpr int strip_columns = strip_packs * pack_size;
constexpr int most_strip_rows = 128;
using StripSums = float[most_strip_rows][strip_columns + 1];

__global__ void __launch_bounds__(strip_packs* most_strip_rows)
    add_partial_sums_kernel(const __grid_constant__ PartialSumList list) {
  StripSums& shared = shared_memory<StripSums>();
  const Matrix<float>& partials = list.rows[blockIdx.y];
  const int64_t first = static_cast<int64_t>(blockIdx.x) * strip_columns;
  Pack sum{};
  if (const int64_t column = first + threadIdx.x * pack_size; column < partials.columns) {
    for (int64_t row = threadIdx.y; row < partials.rows; row += blockDim.y) sum += partials.load(row, column);
  }
  each([&](int i) { shared[threadIdx.y][threadIdx.x * pack_size + i] = sum[i]; });
  __syncthreads();
  const unsigned column = threadIdx.y * strip_packs + threadIdx.x;
  if (column >= strip_columns || first + column >= partials.columns) return;
  float total = 0;
  for (unsigned row = 0; row < blockDim.y; ++row) total += shared[row][column];
  list.sums[blockIdx.y][first + column] += total;
}

template <class Element>
__global__ void sum_parts_kernel(Matrix<float> sum, Matrix<Element> parts, Matrix<Element> own, int64_t own_row,
                                 bool accumulate) {
  const Place place(sum);
  if (!place.inside) return;
  Pack total = accumulate ? sum.load(place) : Pack{};
  for (int64_t rank = 0; rank < parts.rows; ++rank) {
    total += rank == own_row ? own.load(place) : parts.load(rank, place.column);
  }
  sum.store(place, total);
}

constexpr int64_t most_partials = partial_sum_bytes / sizeof(ExactSum);
static_assert(ExactSum{}.digits.size() == warp_size && SumLanes{}.size() == pack_size);

// Each lane makes a term of one block, and keeps one digit of the sum of its warp's terms.
__global__ void partial_powers_kernel(ExactSum* partials, int64_t warps, Matrix<float> values, bool squared) {
  const int64_t warp = warp_row();
  if (warp >= warps) return;
  int64_t digit = 0;
  for (int64_t first = warp * warp_size * sum_block; first < values.columns; first += warps * warp_size * sum_block) {
    SumLanes lanes{};
    const int64_t block = first + threadIdx.x * sum_block;
    for (int64_t column = block; column < std::min(block + sum_block, values.columns); column += pack_size) {
      const Pack x = values.load(0, column);
      each([&](int i) { lanes[i] = fma(static_cast<double>(x[i]), squared ? x[i] : 1.0, lanes[i]); });
    }
    const double term = folded(lanes);
    for (int distance = 0; distance < warp_size; ++distance) {
      digit += ExactSum::digit_of(__shfl_xor_sync(whole_warp, term, distance), static_cast<int>(threadIdx.x));
    }
  }
  partials[warp].digits[threadIdx.x] = digit;
}

using WarpDigits = int64_t[warp_size][warp_size];

__global__ void __launch_bounds__(warp_size* warp_size)
    add_partials_kernel(ExactSum* total, const ExactSum* partials, int64_t count) {
  WarpDigits& slots = shared_memory<WarpDigits>();
  int64_t digit = 0;
  for (int64_t index = threadIdx.y; index < count; index += blockDim.y) digit += partials[index].digits[threadIdx.x];
  slots[threadIdx.y][threadIdx.x] = digit;
  __syncthreads();
  if (threadIdx.y != 0) return;
  for (unsigned warp = 1; warp < blockDim.y; ++warp) digit += slots[warp][threadIdx.x];
  total->digits[threadIdx.x] += digit;
}

}  // namespace

void add_column_sums(const Queue& queue, const Tensor& sums, const Tensor& matrix) {
  with_type(matrix.type, [&]<class Element>(Element) {
    add_down_columns<1>(queue, "column sums", {sums.row<float>()}, matrix, PlainTerms<Element>{matrix});
  });
}

void add_partial_sums(const Queue& queue, std::span<const PartialSums> all) {
  PartialSumList list{};
  unsigned count = 0;
  for (const auto& [sums, rows] : all) {
    if (sums == nullptr) continue;
    list.sums[count] = sums;
    list.rows[count++] = rows;
  }
  const Matrix<float>& shape = list.rows[0];
  const auto rows = block_count(std::clamp<int64_t>(round_up(shape.rows / 4, pack_size), pack_size, most_strip_rows));
  launch(queue, "sum of partial sums", add_partial_sums_kernel,
         {{block_count(divide_up(shape.columns, strip_columns)), count}, {strip_packs, rows}, sizeof(StripSums)}, list);
}

void sum_parts(const Queue& queue, const Tensor& sum, const Tensor& parts, const Tensor& own, int64_t own_row,
               bool accumulate) {
  with_type(parts.type, [&]<class Element>(Element) {
    launch(queue, "sum of parts", sum_parts_kernel<Element>, pack_grid(sum), sum, parts, own, own_row, accumulate);
  });
}

void add_powers(const Queue& queue, ExactSum* total, const Tensor& values, bool squared) {
  if (values.elements() == 0) return;
  const int64_t warps = std::min(most_partials, divide_up(values.elements(), warp_size * sum_block));
  auto* partials = reinterpret_cast<ExactSum*>(queue.partial_sums);
  launch(queue, "partial sums", partial_powers_kernel, warp_grid(warps), partials, warps,
         values.reshaped(1, values.elements()), squared);
  launch(queue, "total", add_partials_kernel,
         {1, {warp_size, block_count(std::min<int64_t>(warps, warp_size))}, sizeof(WarpDigits)}, total, partials,
         warps);
}

}  // namespace shardwise::cuda
