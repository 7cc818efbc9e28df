// Copies the factors of a matrix multiplication into panels, in which the innermost loop reads them straight through.
// The copy also widens and transposes them.
#if defined(SHARDWISE_KERNELS_PACKING_TOGGLE) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDWISE_KERNELS_PACKING_TOGGLE
#undef SHARDWISE_KERNELS_PACKING_TOGGLE
#else
#define SHARDWISE_KERNELS_PACKING_TOGGLE
#endif

#include "runtime/cpu/kernels/copy-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardwise::HWY_NAMESPACE {

// Cuts `source` [depth, columns] into panels of `width` columns. Each becomes a dense [depth, width] in `packed`, with
// its last vector padded with zeros.
template <int64_t width>
void pack_across(float* packed, const Tensor& source) {
  constexpr int64_t rows_at_once = 8;  // as in fetch_block
  const int64_t depth = source.rows;
  const int64_t columns = source.columns;
  const int64_t stride = source.stride;
  with_type(source.type, [&]<class Element>(Element) {
    for (int64_t first = 0; first < depth; first += rows_at_once) {
      const int64_t rows = std::min(rows_at_once, depth - first);
      for (int64_t column = 0; column < columns; column += width) {
        const Element* from = source.row<Element>(first) + column;
        float* to = packed + column * depth + first * width;
        const int64_t left = columns - column;
        for (int64_t k = 0; k < rows; ++k, from += stride, to += width) {
#pragma GCC unroll 4
          for (int64_t i = 0; i < width; i += lanes) {
            __builtin_prefetch(from + rows_at_once * stride + i);
            if (i < left) store(load(from + i, std::min(lanes, left - i)), to + i);
          }
        }
      }
    }
  });
}

// The same panels from `source` [columns, depth].
template <int64_t width>
void pack_along(float* packed, const Tensor& source) {
  for (int64_t column = 0; column < source.rows; column += width) {
    const Tensor panel = Tensor::dense(packed + column * source.columns, DType::fp32, source.columns, width);
    const int64_t count = std::min(width, source.rows - column);
    if (count % lanes != 0) std::memset(panel.data, 0, panel.bytes());
    transpose_block(panel, source.row_range(column, count));
  }
}

}  // namespace shardwise::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
