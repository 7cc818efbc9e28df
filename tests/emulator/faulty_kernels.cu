#include "emulator/faulty_kernels.h"
#include "runtime/cuda/kernels/threads.cuh"

namespace shardwise::cuda {
namespace {

constexpr unsigned threads = 64;

__global__ void reverse_kernel(float* out, const float* in, Mistake mistake) {
  const auto is = [&](Mistake which) { return mistake == which ? 1U : 0U; };
  float4* shared = &shared_memory<float4>();
  const unsigned index = blockIdx.x * threads + threadIdx.x;
  const float* first = in + 4 * (index + is(Mistake::past_the_end)) + (index == 3 ? is(Mistake::misaligned_vector) : 0);
  shared[threadIdx.x + is(Mistake::past_shared_memory)] = *reinterpret_cast<const float4*>(first);
  if (mistake != Mistake::missing_barrier && (mistake != Mistake::barrier_in_a_branch || threadIdx.x < 32)) {
    __syncthreads();
  }
  if (mistake == Mistake::barrier_in_a_branch) return;
  reinterpret_cast<float4*>(out)[mistake == Mistake::blocks_share_output ? threadIdx.x : index] =
      shared[threads - 1 - threadIdx.x];
  if (mistake == Mistake::misaligned_word)
    *reinterpret_cast<uint32_t*>(reinterpret_cast<char*>(&out[4 * index]) + 2) = 0;
  if (mistake == Mistake::shuffle_from_exited_lane && threadIdx.x == 5) return;
  if (mistake != Mistake::shuffle_in_a_branch || threadIdx.x % 2 == 0) across_lanes(1.0F);
  __syncthreads();
}

}  // namespace

void reverse_vectors(cudaStream_t stream, float* out, const float* in, Mistake mistake) {
  const size_t shared_bytes = mistake == Mistake::too_much_shared_memory ? 50 << 10 : threads * sizeof(float4);
  start_kernel("reverse", reverse_kernel, 2, mistake == Mistake::too_many_threads ? 1025 : threads, shared_bytes,
               stream, out, in, mistake);
  check(cudaGetLastError(), "reverse");
}

}  // namespace shardwise::cuda
