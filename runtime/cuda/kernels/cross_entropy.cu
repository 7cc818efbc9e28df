// Softmax cross-entropy and its gradient: a block for each token, which reads its logits twice.
#include <cfloat>
#include <cmath>

#include "runtime/cuda/kernels/packs.cuh"

namespace shardwise::cuda {
namespace {

constexpr int most_threads = 512;

struct Slots {
  float maxima[warp_size];
  float sums[warp_size];
};

template <class Element>
__global__ void __launch_bounds__(most_threads)
    cross_entropy_kernel(Matrix<float> losses, Matrix<Element> gradient, Matrix<float> logits, Matrix<int32_t> targets,
                         float weight) {
  const int64_t token = blockIdx.x;
  const int threads = static_cast<int>(blockDim.x);
  const int32_t target = targets(token);
  if (target == no_target) {
    if (threadIdx.x == 0) losses(token) = 0;
    if (gradient) for_packs(logits.columns, threads, [&](int64_t column) { gradient.store(token, column, {}); });
    return;
  }
  if (target < 0 || target >= logits.columns) __trap();
  const float right = logits(token, target);  // before the barriers, after which the gradient may replace it

  // Each thread sums against its own largest logit so far.
  float largest = -FLT_MAX;
  float sum = 0;
  for_packs(logits.columns, threads, [&](int64_t column) {
    const Pack x = logits.load(token, column, /*padding=*/-INFINITY);
    const float before = largest;
    each([&](int i) { largest = fmaxf(largest, x[i]); });
    float part = 0;
    each([&](int i) { part += expf(x[i] - largest); });
    sum = fmaf(sum, expf(before - largest), part);
  });
  Slots& slots = shared_memory<Slots>();
  const float maximum = across_block(largest, slots.maxima, Larger{});
  sum = across_block(sum * expf(largest - maximum), slots.sums);
  if (threadIdx.x == 0) losses(token) = (maximum - right) + logf(sum);
  if (!gradient) return;

  const float factor = weight / sum;
  for (int64_t first = 0; first < logits.columns; first += int64_t{threads} * pack_size) {
    const int64_t column = first + int64_t{threadIdx.x} * pack_size;
    Pack x = logits.load(token, column);
    each([&](int i) { x[i] = (expf(x[i] - maximum) - (column + i == target ? sum : 0)) * factor; });
    __syncthreads();  // a 16-bit gradient may lie on logits that other threads read
    gradient.store(token, column, x);
  }
}

}  // namespace

void cross_entropy(const Queue& queue, const Tensor& losses, const Tensor& gradient, const Tensor& logits,
                   const Tensor& targets, float weight) {
  const int64_t threads = std::min<int64_t>(most_threads, round_up(divide_up(logits.columns, pack_size), warp_size));
  with_type(gradient.type, [&]<class Element>(Element) {
    launch(queue, "cross-entropy", cross_entropy_kernel<Element>,
           {block_count(logits.rows), static_cast<unsigned>(threads), sizeof(Slots)}, losses, gradient, logits, targets,
           weight);
  });
}

}  // namespace shardwise::cuda
