// One small kernel, right or with a chosen mistake.
#pragma once

#include <cuda_runtime_api.h>

#include <cstdint>

namespace shardwise::cuda {

enum class Mistake : uint8_t {
  none,
  missing_barrier,
  barrier_in_a_branch,
  past_the_end,
  past_shared_memory,
  misaligned_vector,
  misaligned_word,
  blocks_share_output,
  shuffle_in_a_branch,
  shuffle_from_exited_lane,
  too_much_shared_memory,
  too_many_threads,
};

constexpr int reversed_floats = 2 * 64 * 4;

// Reverses the vectors of four floats in each half of `in`. Throws if the launch fails.
void reverse_vectors(cudaStream_t stream, float* out, const float* in, Mistake mistake = Mistake::none);

}  // namespace shardwise::cuda
