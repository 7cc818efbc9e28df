// Softmax cross-entropy and its gradient, with a block for each token. The gradient needs the logits a second time, so
// the block keeps as many in shared memory as fit: all of GPT-2's on an H100. It then has its SM to itself, which also
// leaves more of the L2 cache for the rest of its row.
#include <cfloat>
#include <cmath>

#include "runtime/cuda/kernels/packs.cuh"

namespace shardwise::cuda {
namespace {

constexpr int most_threads = 1024;

struct Slots {
  float maxima[warp_size];
  float sums[warp_size];
};

// The packs that this thread has read in its first `rounds` rounds. They lie behind the slots.
struct KeptLogits {
  __device__ float4& part(int round, int half) const { return words[(2 * round + half) * blockDim.x + threadIdx.x]; }
  __device__ void keep(int round, const Pack& x) const {
    part(round, 0) = {x[0], x[1], x[2], x[3]};
    part(round, 1) = {x[4], x[5], x[6], x[7]};
  }
  __device__ Pack load(int round) const {
    const float4 low = part(round, 0);
    const float4 high = part(round, 1);
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  }

  float4* words;
  int rounds;
};

template <class Element>
__global__ void __launch_bounds__(most_threads)
    cross_entropy_kernel(Matrix<float> losses, Matrix<Element> gradient, Matrix<float> logits, Matrix<int32_t> targets,
                         float weight, Matrix<float> token_weights, int kept_rounds) {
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

  Slots& slots = shared_memory<Slots>();
  const KeptLogits kept{reinterpret_cast<float4*>(&slots + 1), kept_rounds};
  const auto column_of = [&](int round) { return (int64_t{round} * threads + threadIdx.x) * pack_size; };
  const auto read = [&](int round) { return logits.load(token, column_of(round), /*padding=*/-INFINITY); };
  const auto rounds = static_cast<int>((logits.columns - 1) / (threads * pack_size) + 1);

  // Each thread sums against its own largest logit so far, while its next pack is on its way.
  float largest = -FLT_MAX;
  float sum = 0;
  Pack next = read(0);
  for (int round = 0; round < rounds; ++round) {
    const Pack x = next;
    next = read(round + 1);
    if (round < kept.rounds) kept.keep(round, x);
    const float before = largest;
    each([&](int i) { largest = fmaxf(largest, x[i]); });
    float part = 0;
    each([&](int i) { part += __expf(x[i] - largest); });
    sum = fmaf(sum, __expf(before - largest), part);
  }
  const float maximum = across_block(largest, slots.maxima, Larger{});
  sum = across_block(sum * __expf(largest - maximum), slots.sums);
  if (threadIdx.x == 0) losses(token) = (maximum - right) + logf(sum);
  if (!gradient) return;

  const float factor = (token_weights ? weight * token_weights(token) : weight) / sum;
  const auto write = [&](int round, Pack x) {
    each([&](int i) { x[i] = (__expf(x[i] - maximum) - (column_of(round) + i == target ? sum : 0)) * factor; });
    gradient.store(token, column_of(round), x);
  };
  next = read(kept.rounds);
  for (int round = 0; round < kept.rounds; ++round) write(round, kept.load(round));
  for (int round = kept.rounds; round < rounds; ++round) {
    const Pack x = next;
    next = read(round + 1);
    __syncthreads();  // a 16-bit gradient may lie on logits that other threads read
    write(round, x);
  }
}

}  // namespace

void cross_entropy(const Queue& queue, const Tensor& losses, const Tensor& gradient, const Tensor& logits,
                   const Tensor& targets, float weight, const Tensor& token_weights) {
  const int64_t threads = std::min<int64_t>(most_threads, round_up(divide_up(logits.columns, pack_size), warp_size));
  const int64_t round_bytes = threads * pack_size * size_of(DType::fp32);
  const int64_t room = (queue.most_shared_bytes - static_cast<int64_t>(sizeof(Slots))) / round_bytes;
  const int64_t kept_rounds = gradient ? std::min(room, divide_up(logits.columns, threads * pack_size)) : 0;
  with_type(gradient.type, [&]<class Element>(Element) {
    launch(queue, "cross-entropy", cross_entropy_kernel<Element>,
           {block_count(logits.rows), static_cast<unsigned>(threads), sizeof(Slots) + kept_rounds * round_bytes},
           losses, gradient, logits, targets, weight, token_weights, static_cast<int>(kept_rounds));
  });
}

}  // namespace shardwise::cuda
