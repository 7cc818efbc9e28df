// Matrix multiplications through cuBLASLt, summed in fp32, with the algorithms of each shape looked up once.
// Where it has none, the plain kernel takes over. Its GELU epilogue is not used, since a recomputed activation could
// not repeat those bits.
#pragma once

#include <cublasLt.h>

#include <array>
#include <compare>
#include <cstdint>
#include <map>
#include <vector>

#include "runtime/cuda/calls.h"
#include "runtime/cuda/handles.h"
#include "runtime/cuda/kernels/kernels.h"

namespace shardwise::cuda {

class CublasMatmul {
 public:
  void choose(const KernelChoices& choices) { choices_ = choices; }
  void multiply(const Queue& queue, const Tensor& out, const Tensor& a, const Tensor& b, const MatmulOptions& product,
                const Batches& batches = {});

 private:
  // All that an algorithm's validity depends on.
  struct Operand {
    DType type;
    int64_t rows, columns, stride, batch_stride;
    uint32_t alignment;
    auto operator<=>(const Operand&) const = default;
  };
  struct Shape {
    std::array<Operand, 3> operands;  // out, a, b
    int32_t batches;
    bool transpose_a, transpose_b, bias, tf32;
    auto operator<=>(const Shape&) const = default;
  };
  struct Descriptors {
    cublasLtMatmulDescOpaque_t operation;
    std::array<cublasLtMatrixLayoutOpaque_t, 3> layouts;
    std::vector<cublasLtMatmulAlgo_t> algorithms;  // the best first; one that is refused is dropped
  };

  // False if cuBLASLt has no algorithm for it.
  bool attempt(const Queue& queue, const Tensor& out, const Tensor& a, const Tensor& b, const MatmulOptions& product,
               const Batches& batches);
  Descriptors describe(const Shape& shape, const void* bias);

  Owned<cublasLtHandle_t, cublasLtDestroy> handle_;  // made on first use, since most streams have none
  std::map<Shape, Descriptors> descriptors_;
  KernelChoices choices_;
};

}  // namespace shardwise::cuda
