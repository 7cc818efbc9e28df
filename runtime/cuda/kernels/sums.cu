// Sums of gradients and losses: down columns, across ranks' parts, and to one number.
#include "runtime/cuda/kernels/column_sums.cuh"

namespace shardwise::cuda {
namespace {

template <class Element>
struct PlainTerms {
  __device__ void operator()(int64_t row, int64_t column, Pack (&sums)[1]) const {
    sums[0] += matrix.load(row, column);
  }

  Matrix<Element> matrix;
};

template <class Element>
__global__ void sum_parts_kernel(Matrix<float> sum, Matrix<Element> parts, Matrix<Element> own, int64_t own_row,
                                 bool accumulate) {
  const Place place(sum);
  if (!place.inside) return;
  Pack total{};
  for (int64_t rank = 0; rank < parts.rows; ++rank) {
    total += rank == own_row ? own.load(place) : parts.load(rank, place.column);
  }
  if (accumulate) total += sum.load(place);
  sum.store(place, total);
}

constexpr int64_t most_partials = 1024;
static_assert(most_partials * sizeof(double) <= partial_sum_bytes);
using Slots = double[warp_size];

// In double precision: the square of a scaled gradient can overflow fp32.
__global__ void partial_powers_kernel(double* partials, Matrix<float> values, bool squared) {
  const int64_t step = static_cast<int64_t>(gridDim.x) * block_size * pack_size;
  double sum = 0;
  for (int64_t column = (static_cast<int64_t>(blockIdx.x) * block_size + threadIdx.x) * pack_size;
       column < values.columns; column += step) {
    const Pack x = values.load(0, column);
    each([&](int i) {
      const double value = x[i];
      sum = fma(value, squared ? value : 1.0, sum);
    });
  }
  sum = across_block(sum, shared_memory<Slots>());
  if (threadIdx.x == 0) partials[blockIdx.x] = sum;
}

__global__ void add_partials_kernel(double* total, const double* partials, unsigned count) {
  double sum = 0;
  for (unsigned index = threadIdx.x; index < count; index += warp_size) sum += partials[index];
  sum = across_lanes(sum);
  if (threadIdx.x == 0) *total += sum;
}

}  // namespace

void add_column_sums(const Queue& queue, const Tensor& sums, const Tensor& matrix) {
  with_type(matrix.type, [&]<class Element>(Element) {
    add_down_columns<1>(queue, "column sums", {{sums.row<float>()}}, matrix, PlainTerms<Element>{matrix});
  });
}

void sum_parts(const Queue& queue, const Tensor& sum, const Tensor& parts, const Tensor& own, int64_t own_row,
               bool accumulate) {
  with_type(parts.type, [&]<class Element>(Element) {
    launch(queue, "sum of parts", sum_parts_kernel<Element>, pack_grid(sum), sum, parts, own, own_row, accumulate);
  });
}

void add_powers(const Queue& queue, double* total, const Tensor& values, bool squared) {
  if (values.elements() == 0) return;
  const unsigned blocks = block_count(std::min(most_partials, divide_up(values.elements(), block_size * pack_size)));
  auto* partials = reinterpret_cast<double*>(queue.partial_sums);
  launch(queue, "partial sums", partial_powers_kernel, {blocks, block_size, sizeof(Slots)}, partials,
         values.reshaped(1, values.elements()), squared);
  launch(queue, "total", add_partials_kernel, {1, warp_size}, total, partials, blocks);
}

}  // namespace shardwise::cuda
