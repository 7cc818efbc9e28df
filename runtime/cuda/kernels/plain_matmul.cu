// Matrix multiplication in its plainest tiled form, with a thread for each element of the output and no tensor cores.
#include "runtime/cuda/kernels/packs.cuh"

namespace shardwise::cuda {
namespace {

constexpr int plain_side = 16;

// A factor as the multiplication sees it, so after any transposition. Outside it are zeros.
template <class Element>
struct PlainFactor {
  __device__ float at(int64_t row, int64_t column) const {
    const int64_t stored_row = transposed ? column : row;
    const int64_t stored_column = transposed ? row : column;
    if (stored_row >= stored.rows || stored_column >= stored.columns) return 0;
    return widened(stored(stored_row, stored_column + blockIdx.y * batch_stride));
  }

  Matrix<Element> stored;
  bool transposed;
  int64_t batch_stride;
};

using PlainTiles = float[2][plain_side][plain_side];

template <class Out, class In>
__global__ void plain_matmul_kernel(Matrix<Out> out, Matrix<Out> added, int64_t batch_stride, PlainFactor<In> a,
                                    PlainFactor<In> b, int64_t depth, float scale) {
  auto& [left, right] = shared_memory<PlainTiles>();
  const int64_t across = (out.columns - 1) / plain_side + 1;
  const int64_t row = blockIdx.x / across * plain_side + threadIdx.y;
  const int64_t column = blockIdx.x % across * plain_side + threadIdx.x;
  const bool inside = row < out.rows && column < out.columns;
  float sum = 0;
  for (int64_t first = 0; first < depth; first += plain_side) {
    left[threadIdx.y][threadIdx.x] = a.at(row, first + threadIdx.x);
    right[threadIdx.y][threadIdx.x] = b.at(first + threadIdx.y, column);
    __syncthreads();
    float part = 0;
    for (int k = 0; inside && k < plain_side; ++k) part = fmaf(left[threadIdx.y][k], right[k][threadIdx.x], part);
    sum += part;
    __syncthreads();
  }
  if (!inside) return;
  const int64_t in_batch = column + blockIdx.y * batch_stride;
  assign(out(row, in_batch), scale * sum + (added ? widened(added(row, in_batch)) : 0));
}

}  // namespace

void plain_matmul(const Queue& queue, const Tensor& out, const Tensor& a, const Tensor& b, const MatmulOptions& product,
                  const Batches& batches) {
  const Grid grid{
      {block_count(divide_up(out.rows, plain_side) * divide_up(out.columns, plain_side)), block_count(batches.count)},
      {plain_side, plain_side},
      sizeof(PlainTiles)};
  with_type(a.type, [&]<class In>(In) {
    const auto start = [&]<class Out>(Out) {
      launch(queue, "plain matrix multiplication", plain_matmul_kernel<Out, In>, grid, out,
             product.accumulate ? out : product.residual, batches.out, {a, product.transpose_a, batches.a},
             {b, product.transpose_b, batches.b}, product.transpose_a ? a.rows : a.columns, product.scale);
    };
    out.type == DType::fp32 ? start(float{}) : start(In{});
  });
}

}  // namespace shardwise::cuda
