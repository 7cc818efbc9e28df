#include "runtime/tensor.h"

#include "runtime/error.h"
#include "runtime/numerics/elements.h"

namespace shardwise {

Tensor Carver::take(DType type, int64_t rows, int64_t columns) {
  const int64_t offset = round_up(used_, alignment_bytes);
  used_ = offset + rows * columns * size_of(type);
  if (base_ == nullptr) return Tensor::dense(nullptr, type, rows, columns);
  expect(used_ <= capacity_, "a buffer is carved into more than it was sized for");
  return Tensor::dense(base_ + offset, type, rows, columns);
}

}  // namespace shardwise
