// The types, head sizes and GPUs that the flash attention kernels support. It needs no CUDA, so a run can be planned
// anywhere.
#pragma once

#include <cstdint>
#include <string_view>

#include "runtime/tensor.h"

namespace shardwise::cuda {

// The backward pass stores this much for each token and head.
constexpr int64_t query_term_bytes = 16;

// Returns why attention must run as separate matrix multiplications instead, or nothing if it need not. `architecture`
// is what the GPU's kernels were compiled for: 80 for sm_80.
constexpr std::string_view flash_obstacle(DType type, int64_t head_size, int architecture) {
  if (type == DType::fp32) return "flash attention needs bf16 or fp16";
  if (head_size > 256 || head_size % 8 != 0)
    return "flash attention needs a head size up to 256 that is a multiple of 8";
  if (type == DType::bf16 && architecture < 80)
    return "this build's kernels are for sm_75, where flash attention has no bf16 (see CMAKE_CUDA_ARCHITECTURES)";
  return {};
}

}  // namespace shardwise::cuda
