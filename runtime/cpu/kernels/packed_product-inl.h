// One thread's large matrix multiplication, after Goto and van de Geijn. The right factor is copied a block at a time
// into the order in which patches read it, and stays in the L2 cache while strips of the left one pass by. That
// copy also widens and transposes it, so neither costs anything more.
#if defined(SHARDWISE_KERNELS_PACKED_PRODUCT_TOGGLE) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDWISE_KERNELS_PACKED_PRODUCT_TOGGLE
#undef SHARDWISE_KERNELS_PACKED_PRODUCT_TOGGLE
#else
#define SHARDWISE_KERNELS_PACKED_PRODUCT_TOGGLE
#endif

#include <unistd.h>

#include "runtime/cpu/kernels/packing-inl.h"
#include "runtime/cpu/kernels/patch-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardwise::HWY_NAMESPACE {

constexpr int64_t most_packed_depth = 384;
constexpr int64_t most_block_bytes = 768 << 10;
// AVX-512 takes three cache lines a step from the L2 cache. With AVX2, asking ahead gains nothing.
constexpr bool prefetches_block = lanes == 16;

// A strip of the left factor against every panel of a packed block. The strip has all rows of a patch, even where `out`
// has fewer. A transposed one lies in a panel of `lanes` rows.
template <bool transposed>
HWY_NOINLINE HWY_FLATTEN void multiply_strip(const Tensor& out, const Tensor& left, const float* right, int64_t depth,
                                             bool accumulate) {
  Strips strips{left.row<float>(), transposed ? 1 : left.stride, transposed ? lanes : 1, right, patch_columns, depth};
  std::array<float, patch_rows * patch_columns> edge;
  for (int64_t column = 0; column < out.columns; column += patch_columns, strips.b += patch_columns * depth) {
    const int64_t columns = std::min(patch_columns, out.columns - column);
    const bool whole = out.rows == patch_rows && columns % lanes == 0;
    float* sums = reinterpret_cast<float*>(out.data) + column;
    // They arrive from memory while the depth runs through.
    for (int64_t r = 0; r < out.rows; ++r) {
      for (int64_t c = 0; c < columns; c += 16) __builtin_prefetch(sums + r * out.stride + c);
    }
    with_patch_vectors(columns, [&](auto vectors) {
      multiply_patch<vectors, prefetches_block>(whole ? sums : edge.data(), whole ? out.stride : patch_columns, strips,
                                                accumulate && whole);
    });
    for (int64_t r = 0; r < out.rows && !whole; ++r) {
      if (accumulate) {
        add_row(sums + r * out.stride, &edge[r * patch_columns], columns);
      } else {
        std::copy_n(&edge[r * patch_columns], columns, sums + r * out.stride);
      }
    }
  }
}

// Equal blocks of whole patches, each within half of this CPU's L2 cache.
inline int64_t block_columns(int64_t floats_per_column, int64_t columns) {
  static const int64_t bytes = std::clamp<int64_t>(::sysconf(_SC_LEVEL2_CACHE_SIZE) / 2, 128 << 10, most_block_bytes);
  const int64_t most_panels = std::max<int64_t>(1, bytes / size_of(DType::fp32) / floats_per_column / patch_columns);
  const int64_t panels = divide_up(columns, patch_columns);
  return divide_up(panels, divide_up(panels, most_panels)) * patch_columns;
}

class PackedProduct {
 public:
  PackedProduct(Carver& memory, int64_t most_rows)
      : left_(memory.take(DType::fp32, most_rows, most_packed_depth)),
        right_(memory.take(DType::fp32, 1, most_block_bytes / size_of(DType::fp32))) {}

  // The depth is summed in equal parts, which follow from it alone.
  static int64_t part_of(int64_t depth) { return round_up(divide_up(depth, divide_up(depth, most_packed_depth)), 32); }

  // Multiplies a and b into sums_at(row, rows, column, columns), or adds to them with `accumulate`. `finish` is called
  // with the same arguments for each part that is complete, while it is still in the cache.
  template <class SumsAt, class Finish>
  void multiply(const Factor& a, const Factor& b, bool accumulate, const SumsAt& sums_at, const Finish& finish) const {
    const auto multiply_next = a.transposed ? multiply_strip<true> : multiply_strip<false>;
    const auto pack_right = b.transposed ? pack_along<patch_columns> : pack_across<patch_columns>;
    const int64_t part = part_of(b.rows());
    const int64_t block = block_columns(part, b.columns());
    for (int64_t first = 0; first < b.rows(); first += part) {
      const int64_t depth = std::min(part, b.rows() - first);
      const Factor left = a.column_range(first, depth);
      if (a.transposed) pack_across<lanes>(left_.row<float>(), left.stored);
      for (int64_t column = 0; column < b.columns(); column += block) {
        const int64_t columns = std::min(block, b.columns() - column);
        pack_right(right_.row<float>(), b.row_range(first, depth).column_range(column, columns).stored);
        for (int64_t row = 0; row < a.rows(); row += patch_rows) {
          const int64_t rows = std::min(patch_rows, a.rows() - row);
          const Tensor strip =
              a.transposed ? packed_strip(row, depth) : readable_strip(left.stored.row_range(row, rows));
          multiply_next(sums_at(row, rows, column, columns), strip, right_.row<float>(), depth,
                        accumulate || first > 0);
          if (first + depth == b.rows()) finish(row, rows, column, columns);
        }
      }
    }
  }

 private:
  Tensor packed_strip(int64_t row, int64_t depth) const {
    return left_.column_range(row / lanes * lanes * depth + row % lanes, 0);
  }

  // A whole strip in fp32 is read where it lies, unless its rows would fill all eight ways of one set of the L1
  // cache. Any other is copied, and padded with zeros.
  Tensor readable_strip(const Tensor& strip) const {
    const bool crowds = patch_rows >= 8 && strip.stride % 1024 == 0;
    if (strip.type == DType::fp32 && strip.rows == patch_rows && !crowds) return strip;
    const Tensor copy = left_.reshaped(patch_rows, strip.columns + 16);
    std::memset(copy.row(strip.rows), 0, copy.row_range(strip.rows, patch_rows - strip.rows).bytes());
    fetch_block(copy.row_range(0, strip.rows).column_range(0, strip.columns), strip);
    return copy;
  }

  Tensor left_;
  Tensor right_;
};

}  // namespace shardwise::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
