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
  expect(!product.b_in_nf4 || b.columns % nf4_matrix_columns == 0, "a matrix in NF4 has too odd a width");
  const Tensor& residual = product.residual;
  expect(!residual || (!product.accumulate && residual.type == out.type && residual.rows == out.rows &&
                       residual.columns == out.columns && residual.stride == out.stride),
         "a matrix multiplication's residual does not match its output");
  expect(product.scale == 1 || (!product.accumulate && !product.bias && !residual),
         "something is added to a scaled matrix multiplication");
}

int64_t check_grouped_matmul(const Tensor& out, const Tensor& a, const Tensor& b, const Tensor& offsets,
                             const MatmulOptions& product) {
  const int64_t groups = offsets.rows - 1;
  const int64_t stacked = product.transpose_a ? out.rows : b.rows;
  expect(groups > 0 && stacked % groups == 0, "a grouped matrix multiplication's matrices are not equally large");
  expect(!product.bias && !(product.transpose_a && (product.transpose_b || product.residual)),
         "a grouped matrix multiplication has an option that it cannot take");
  const int64_t rows = stacked / groups;
  check_matmul(product.transpose_a ? out.row_range(0, rows) : out, a, product.transpose_a ? b : b.row_range(0, rows),
               product);
  return rows;
}

void check_norm(const Norm& norm) {
  expect(norm.centred || !norm.bias, "a Norm with a bias is a LayerNorm, so it needs `centred = true`");
}

}  // namespace shardwise
