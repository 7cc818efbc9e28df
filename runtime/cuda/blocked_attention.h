// Attention where the flash kernels do not apply: cuBLASLt's matrix multiplications on a block of one row's queries at
// a time, so that memory is linear in the row's length.
#pragma once

#include "runtime/cuda/matmul.h"
#include "runtime/cuda/workspace.h"

namespace shardwise::cuda {

struct BlockedAttention {
  void forward(const Tensor& out, const Tensor& logsumexp) const;
  void backward(const Tensor& qkv_gradient, const Tensor& out_gradient, const Tensor& logsumexp,
                const Tensor& row_terms) const;

  const Queue& queue;
  CublasMatmul& matmul;
  Carver memory;
  const Tensor& qkv;
  const Attention& attention;
};

}  // namespace shardwise::cuda
