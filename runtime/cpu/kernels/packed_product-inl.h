// One thread's large matrix multiplication in fp32, after Goto and van de Geijn. Its factors are copied piece by piece
// into the order in which patches read them. That copy also widens and transposes them, so neither costs anything more.
#if defined(SHARDWISE_KERNELS_PACKED_PRODUCT_TOGGLE) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDWISE_KERNELS_PACKED_PRODUCT_TOGGLE
#undef SHARDWISE_KERNELS_PACKED_PRODUCT_TOGGLE
#else
#define SHARDWISE_KERNELS_PACKED_PRODUCT_TOGGLE
#endif

#include "runtime/cpu/kernels/patch-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardwise::HWY_NAMESPACE {

// A strip of the left factor stays in the first cache while a block of the right one passes from the second.
constexpr int64_t packed_depth = 256;
constexpr int64_t block_columns = 12 * patch_columns;
// Rows that lie a power of two apart would compete for the same few places in the cache.
constexpr int64_t packed_row_stride = packed_depth + 16;

// Cuts `source` [depth, columns] into panels of `step` columns. Each becomes a dense [depth, width] in `packed`.
template <int64_t step, int64_t width>
void pack_panels(float* packed, const Tensor& source) {
  constexpr int64_t fail_together = 8;  // rows, as in fetch_block
  const int64_t depth = source.rows;
  const int64_t columns = source.columns;
  const int64_t stride = source.stride;
  with_type(source.type, [&]<class Element>(Element) {
    for (int64_t first = 0; first < depth; first += fail_together) {
      for (int64_t column = 0; column < columns; column += step) {
        const Element* from = source.row<Element>(first) + column;
        float* to = packed + (column / step * depth + first) * width;
        const int64_t left = columns - column;
        for (int64_t k = std::min(fail_together, depth - first); k > 0; --k, from += stride, to += width) {
          __builtin_prefetch(from + fail_together * stride);
#pragma GCC unroll 4
          for (int64_t i = 0; i < width; i += lanes) {
            store(left >= width ? load(from + i) : load(from + i, std::clamp<int64_t>(left - i, 0, lanes)), to + i);
          }
        }
      }
    }
  });
}

// Panels of a patch's columns, padded with zeros.
inline void pack_right(const Tensor& packed, const Factor& b) {
  if (!b.transposed) return pack_panels<patch_columns, patch_columns>(packed.row<float>(), b.stored);
  for (int64_t column = 0; column < b.columns(); column += patch_columns) {
    const Tensor panel = Tensor::dense(packed.row<float>() + column * b.rows(), DType::fp32, b.rows(), patch_columns);
    const int64_t count = std::min(patch_columns, b.columns() - column);
    if (count < patch_columns) std::memset(panel.data, 0, panel.bytes());
    transpose_block(panel, b.stored.row_range(column, count));
  }
}

// A patch takes this factor one element at a time, so it keeps the direction in which it is stored.
inline void pack_left(const Tensor& packed, const Factor& a) {
  if (a.transposed) return pack_panels<patch_rows, lanes>(packed.row<float>(), a.stored);
  const Tensor padded = packed.reshaped(round_up(a.rows(), patch_third), packed_row_stride);
  fetch_block(padded.row_range(0, a.rows()).column_range(0, a.columns()), a.stored);
  std::memset(padded.row(a.rows()), 0, padded.row_range(a.rows(), padded.rows - a.rows()).bytes());
}

// Brings the part of a patch that lies inside the output to its place.
inline void store_edge(const Tensor& out, const float* patch, bool accumulate) {
  for (int64_t r = 0; r < out.rows; ++r, patch += patch_columns) {
    auto* sums = out.row<float>(r);
    for (int64_t c = 0; c < out.columns; ++c) sums[c] = accumulate ? sums[c] + patch[c] : patch[c];
  }
}

// The strip of the packed left factor that starts at `row`, against every panel of a packed block.
template <bool transposed>
HWY_NOINLINE HWY_FLATTEN void multiply_strip(const Tensor& out, const float* left, int64_t row, const float* right,
                                             int64_t depth, bool accumulate) {
  const float* a = left + (transposed ? row / patch_rows * depth * lanes : row * packed_row_stride);
  with_patch_rows(out.rows, [&](auto rows) {
    std::array<float, rows * patch_columns> edge;
    for (int64_t column = 0; column < out.columns; column += patch_columns) {
      const int64_t columns = std::min(patch_columns, out.columns - column);
      const bool whole = out.rows == rows && columns == patch_columns;
      float* sums = reinterpret_cast<float*>(out.data) + column;
      // They arrive from memory while the depth runs through.
      for (int64_t r = 0; r < out.rows; ++r) {
        for (int64_t c = 0; c < columns; c += 16) __builtin_prefetch(sums + r * out.stride + c);
      }
      multiply_patch<rows>(
          whole ? sums : edge.data(), whole ? out.stride : patch_columns,
          {a, transposed ? 1 : packed_row_stride, transposed ? lanes : 1, right + column * depth, patch_columns, depth},
          accumulate && whole);
      if (!whole) store_edge(out.column_range(column, columns), edge.data(), accumulate);
    }
  });
}

class PackedProduct {
 public:
  PackedProduct(Carver& memory, int64_t most_rows, int64_t most_columns)
      : left_(memory.take(DType::fp32, divide_up(most_rows, patch_rows) * lanes, packed_depth)),
        right_(memory.take(DType::fp32, packed_depth, most_columns)) {}

  // sums = a b, or += with `accumulate`. finish(row, rows, column, columns) gets each part that is complete, while
  // it is still in the cache.
  template <class Finish>
  void multiply(const Tensor& sums, const Factor& a, const Factor& b, bool accumulate, const Finish& finish) const {
    const auto multiply_next = a.transposed ? multiply_strip<true> : multiply_strip<false>;
    for (int64_t first = 0; first < b.rows(); first += packed_depth) {
      const int64_t depth = std::min(packed_depth, b.rows() - first);
      pack_left(left_, a.column_range(first, depth));
      pack_right(right_, b.row_range(first, depth));
      for (int64_t column = 0; column < sums.columns; column += block_columns) {
        const int64_t columns = std::min(block_columns, sums.columns - column);

        for (int64_t row = 0; row < sums.rows; row += patch_rows) {
          const int64_t rows = std::min(patch_rows, sums.rows - row);
          multiply_next(sums.row_range(row, rows).column_range(column, columns), left_.row<float>(), row,
                        right_.row<float>() + column * depth, depth, accumulate || first > 0);
          if (first + depth == b.rows()) finish(row, rows, column, columns);
        }
      }
    }
  }

 private:
  Tensor left_;
  Tensor right_;
};

}  // namespace shardwise::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
