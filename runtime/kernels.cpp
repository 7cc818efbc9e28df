#include "runtime/kernels.h"

#include "runtime/error.h"

namespace shardwise {

void check_matmul(const Tensor& out, const Tensor& a, const Tensor& b, const MatmulOptions& product) {
  const int64_t depth = product.transpose_a ? a.rows : a.columns;
  expect((product.transpose_a ? a.columns : a.rows) == out.rows &&
             (product.transpose_b ? b.rows : b.columns) == out.columns &&
             (product.transpose_b ? b.columns : b.rows) == depth && depth > 0,
         "a matrix multiplication's shapes differ");
  expect(a.type == b.type && (!product.accumulate || out.type == DType::fp32),
         "a matrix multiplication's types differ");
  const Tensor& residual = product.residual;
  expect(!residual || (!product.accumulate && residual.type == out.type && residual.rows == out.rows &&
                       residual.columns == out.columns && residual.stride == out.stride),
         "a matrix multiplication's residual does not match its output");
  expect(product.scale == 1 || (!product.accumulate && !product.bias && !residual),
         "something is added to a scaled matrix multiplication");
}

void check_norm(const Norm& norm) {
  expect(norm.centred || !norm.bias, "a Norm with a bias is a LayerNorm, so it needs `centred = true`");
}

}  // namespace shardwise
