// Attention through cuDNN, for `attention_kernel: "cudnn"`. It takes our tensors as they lie.
#pragma once

#include <map>
#include <memory>

#include "runtime/cuda/cudnn/library.h"
#include "runtime/cuda/kernels/kernels.h"

namespace shardwise::cuda {

// The two gradients are absent in the forward pass.
struct CudnnOperands {
  Tensor out, logsumexp, qkv, qkv_gradient{}, out_gradient{};
};

// Of all key heads, without rows and a length.
CudnnShape cudnn_shape_of(const CudnnOperands& tensors, const Attention& attention);

class CudnnAttention {
 public:
  CudnnAttention(cudaStream_t stream, int capability) : library_(open_cudnn({stream, capability})) {}

  void run(const Queue& queue, const Tensor& workspace, const CudnnOperands& tensors, const Attention& attention);

 private:
  CudnnGraph& graph_for(const CudnnShape& shape);

  std::unique_ptr<Cudnn> library_;
  std::map<CudnnShape, std::unique_ptr<CudnnGraph>> graphs_;
};

}  // namespace shardwise::cuda
