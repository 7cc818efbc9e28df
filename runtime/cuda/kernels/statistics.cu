// Moves attention's statistics between our layout and cuDNN's.
#include "runtime/cuda/kernels/packs.cuh"

namespace shardwise::cuda {
namespace {

// A thread for each of cuDNN's elements. Those of its padding become zeros.
__global__ void move_statistics_kernel(Matrix<float> padded, Matrix<float> logsumexp, const int32_t* starts,
                                       bool to_cudnn) {
  const int64_t index = static_cast<int64_t>(blockIdx.x) * blockDim.x + threadIdx.x;
  const int64_t line = index / padded.columns;
  if (line >= padded.rows) return;
  const int64_t row = line / logsumexp.columns;
  const int64_t head = line % logsumexp.columns;
  const int64_t token = starts[row] + index % padded.columns;
  const bool exists = token < starts[row + 1];
  if (to_cudnn) {
    padded.data[index] = exists ? logsumexp(token, head) : 0;
  } else if (exists) {
    logsumexp(token, head) = padded.data[index];
  }
}

}  // namespace

void move_statistics(const Queue& queue, const Tensor& padded, const Tensor& logsumexp, const int32_t* starts,
                     bool to_cudnn) {
  launch(queue, "moving attention's statistics", move_statistics_kernel,
         {block_count(divide_up(padded.elements(), block_size)), block_size}, padded, logsumexp, starts, to_cudnn);
}

}  // namespace shardwise::cuda
