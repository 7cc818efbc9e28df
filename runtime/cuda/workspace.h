// How the CUDA kernels divide their workspace. It needs no CUDA, so a run can be planned anywhere.
#pragma once

#include <algorithm>
#include <cstdint>

#include "runtime/cuda/cudnn/division.h"
#include "runtime/cuda/flash_limits.h"
#include "runtime/kernels.h"

namespace shardwise::cuda {

// For one matrix multiplication or one sum at a time. cuBLASLt asks for this much from sm_90 on.
constexpr int64_t scratch_bytes = 32 << 20;

// The slower attention takes a block of queries against all their keys, for several heads at once.
struct AttentionBlocks {
  AttentionBlocks(Carver& memory, DType type, int64_t length, int64_t key_heads, int64_t head_size)
      : queries(std::clamp<int64_t>(length, 1, most_queries)),
        stride(round_up(std::max<int64_t>(length, 1), 64)),
        heads(std::clamp<int64_t>(most_scores / (queries * stride), 1, key_heads)),
        scores(memory.take(DType::fp32, heads * queries, stride)),
        weight_gradients(memory.take(DType::fp32, heads * queries, stride)),
        weights(memory.take(type, heads * queries, stride)),
        score_gradients(memory.take(type, heads * queries, stride)),
        k_sums(memory.take(DType::fp32, length, heads * head_size)),
        v_sums(memory.take(DType::fp32, length, heads * head_size)) {}

  // The most that any row of up to `length` tokens carves. A shorter row may take more heads at once.
  static int64_t most_bytes(DType type, int64_t length, int64_t key_heads, int64_t head_size) {
    const int64_t of_one_head = std::min(length, most_queries) * round_up(length, 64);
    const int64_t scores = std::min(key_heads * of_one_head, std::max(most_scores, of_one_head));
    const int64_t keys = std::min(key_heads * length, std::max(most_scores / 64, length));
    return 2 * (scores * (4 + size_of(type)) + 4 * keys * head_size) + 6 * alignment_bytes;
  }

  static constexpr int64_t most_queries = 256;
  static constexpr int64_t most_scores = 4 << 20;

  int64_t queries;
  int64_t stride;
  int64_t heads;
  Tensor scores, weight_gradients, weights, score_gradients;  // [heads * queries, keys]
  Tensor k_sums, v_sums;                                      // [length, heads * head size]
};

// The scratch, then what attention's backward notes for each token and head, then the blocks. cuDNN takes the place of
// the last two.
inline int64_t workspace_bytes(const KernelNeeds& needs) {
  const int64_t own = round_up(needs.tokens * needs.heads * query_term_bytes, alignment_bytes) +
                      AttentionBlocks::most_bytes(needs.type, needs.longest_row, needs.heads, needs.head_size);
  return scratch_bytes + std::max(own, needs.attention == AttentionKernel::cudnn ? cudnn_workspace_bytes(needs) : 0);
}

}  // namespace shardwise::cuda
