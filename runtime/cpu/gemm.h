// One thread's matrix multiplications (GEMM) through oneDNN, with a cache of primitives by shape. It is used for bf16
// on Intel's CPUs.
#pragma once

#include <cstdint>
#include <memory>

#include "runtime/tensor.h"

namespace shardwise {

// An operand of a matrix multiplication: `stored`, or its transpose.
struct Factor {
  Tensor stored{};
  bool transposed = false;
  // With MatmulOptions::b_in_nf4, the blocks of the whole matrix. `stored` then only says which part of it this is.
  const std::byte* nf4 = nullptr;

  int64_t rows() const { return transposed ? stored.columns : stored.rows; }
  int64_t columns() const { return transposed ? stored.rows : stored.columns; }
  Factor row_range(int64_t first, int64_t count) const {
    return {transposed ? stored.column_range(first, count) : stored.row_range(first, count), transposed, nf4};
  }
  Factor column_range(int64_t first, int64_t count) const {
    return {transposed ? stored.row_range(first, count) : stored.column_range(first, count), transposed, nf4};
  }
};

class Gemm {
 public:
  static constexpr int64_t scratch_bytes = 2 << 20;

  Gemm();
  Gemm(const Gemm&) = delete;
  Gemm& operator=(const Gemm&) = delete;
  ~Gemm();

  // out = a b, or += with `accumulate`. out is fp32, and `scratch` has scratch_bytes.
  void multiply(const Tensor& out, const Factor& a, const Factor& b, bool accumulate, const Tensor& scratch);

 private:
  void multiply_at_once(const Tensor& out, const Factor& a, const Factor& b, bool accumulate, const Tensor& scratch);

  struct Cache;
  std::unique_ptr<Cache> cache_;
};

}  // namespace shardwise
