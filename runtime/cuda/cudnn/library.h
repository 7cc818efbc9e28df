// cuDNN's attention graphs. library.cpp builds them with NVIDIA's frontend, and loads libcudnn.so.9 when first asked.
// A build without that frontend has missing.cpp instead, and the emulator has a file of its own.
//
// Whatever keeps cuDNN from running is thrown as an InputError that says what to do.
#pragma once

#include <cuda_runtime_api.h>

#include <array>
#include <map>
#include <memory>
#include <optional>
#include <string>

#include "runtime/cuda/cudnn/division.h"
#include "runtime/error.h"

namespace shardwise::cuda {

// A graph's tensors. cuDNN knows them by these numbers.
enum class CudnnTensor : uint8_t {
  q = 1,
  k,
  v,
  out,
  q_gradient,
  k_gradient,
  v_gradient,
  out_gradient,
  statistics,   // fp32: each query's logsumexp
  lengths,      // int32: of each row
  qkv_offsets,  // int64: the element at which each row starts, and the end of the last
  out_offsets,  // the same in the output and its gradient
  scale,        // one fp32 value, on the host
};

// [rows, heads, length, head size], in cuDNN's terms. Where a tensor has `offsets`, they replace its first stride.
struct CudnnLayout {
  std::array<int64_t, 4> sizes, strides;
  std::optional<CudnnTensor> offsets{};
};

inline CudnnLayout layout_of(const CudnnShape& shape, CudnnTensor tensor) {
  const auto by_token = [&](int64_t heads, int64_t stride, CudnnTensor offsets) {
    return CudnnLayout{{shape.rows, heads, shape.length, shape.head_size},
                       {shape.length * stride, shape.head_size, stride, 1},
                       offsets};
  };
  const auto list = [](int64_t count) { return CudnnLayout{{count, 1, 1, 1}, {1, 1, 1, 1}}; };
  using enum CudnnTensor;
  switch (tensor) {
    case q:
    case q_gradient: return by_token(shape.heads(), shape.qkv_stride, qkv_offsets);
    case k:
    case v:
    case k_gradient:
    case v_gradient: return by_token(shape.key_heads, shape.qkv_stride, qkv_offsets);
    case out:
    case out_gradient: return by_token(shape.heads(), shape.out_stride, out_offsets);
    case statistics:
      return {{shape.rows, shape.heads(), shape.length, 1}, {shape.heads() * shape.length, shape.length, 1, 1}};
    case lengths: return list(shape.rows);
    case qkv_offsets:
    case out_offsets: return list(shape.rows + 1);
    case scale: break;
  }
  return list(1);
}

class CudnnGraph {
 public:
  virtual ~CudnnGraph() = default;

  virtual int64_t workspace_bytes() const = 0;
  virtual void run(const std::map<CudnnTensor, void*>& tensors, void* workspace) = 0;
};

// The current GPU, and one of its streams.
struct CudnnTarget {
  cudaStream_t stream = nullptr;
  int capability = 0;
  // In place of a GPU: its properties in cuDNN's JSON. Graphs can then be built, but not run.
  std::string properties{};
};

class Cudnn {
 public:
  virtual ~Cudnn() = default;

  // The backward pass is the deterministic one. A graph must not outlive this.
  virtual std::unique_ptr<CudnnGraph> build(const CudnnShape& shape) = 0;
};

std::unique_ptr<Cudnn> open_cudnn(const CudnnTarget& target);
// "9.19.0"
std::string cudnn_version();

[[noreturn]] inline void refuse_cudnn(const std::string& cause) {
  refuse("attention_kernel is \"cudnn\", but {}\nWith attention_kernel \"own\", the run needs no cuDNN.", cause);
}

// `reason` is the library's.
[[noreturn]] inline void refuse_cudnn_shape(const CudnnShape& shape, int capability, const std::string& reason) {
  refuse_cudnn(fmt::format("cuDNN {} has no {} on sm_{} for heads of {} in {}. It says: {}", cudnn_version(),
                           shape.backward ? "deterministic backward pass" : "forward pass", capability, shape.head_size,
                           name_of(shape.type), reason));
}

}  // namespace shardwise::cuda
