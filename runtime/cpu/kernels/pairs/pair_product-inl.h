// One thread's matrix multiplication of pairs. It is blocked like that of fp32, but both factors are packed. Each
// element adds up its stretches in the order of the depth, so its bits do not depend on where it lies.
#if defined(SHARDWISE_KERNELS_PAIR_PRODUCT_TOGGLE) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDWISE_KERNELS_PAIR_PRODUCT_TOGGLE
#undef SHARDWISE_KERNELS_PAIR_PRODUCT_TOGGLE
#else
#define SHARDWISE_KERNELS_PAIR_PRODUCT_TOGGLE
#endif

#include "runtime/cpu/kernels/packed_product-inl.h"
#include "runtime/cpu/kernels/pairs/pair_packing-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardwise::HWY_NAMESPACE {

// Adds one pair of the depth to the sums of a patch.
template <class Dot, int64_t vectors, bool prefetches>
HWY_INLINE void add_pair(Vector* sums, const float* a, const float* b, int64_t step) {
  constexpr int64_t ahead = 8 * lanes;
#pragma GCC unroll 3
  for (int64_t i = 0; prefetches && i < vectors; ++i) __builtin_prefetch(b + i * step + ahead);
  if (prefetches) __builtin_prefetch(a + ahead);
#pragma GCC unroll 24
  for (int64_t i = 0; i < patch_rows * vectors; ++i) {
    const float* column = b + i % vectors * step;
    if constexpr (Dot::is_short_of_registers) {
      if (i % vectors == 2) {
        sums[i] = {Dot::add(sums[i].raw, splat(a[i / vectors]).raw, column)};
        continue;
      }
    }
    sums[i] = {Dot::add(sums[i].raw, splat(a[i / vectors]).raw, load(column).raw)};
  }
}

// A patch of the output: out = a b, or += with `accumulate`.
template <class Dot, int64_t vectors, bool prefetches = false>
HWY_INLINE void multiply_pair_patch(float* out, int64_t stride, const Pairs& left, const Pairs& right,
                                    bool accumulate) {
  constexpr bool is_scaled = Dot::Format::is_scaled;
  constexpr int64_t count = patch_rows * vectors;
  const int64_t step = right.group_step;
  const float* a = left.values;
  const float* b = right.values;
  const float* const last = a + left.depth / 2 * lanes;
  for (int64_t scale = 0; a != last; scale += lanes, accumulate = true) {
    Vector sums[count];  // std::array would drop the vector's attributes
#pragma GCC unroll 24
    for (Vector& sum : sums) sum = hn::Zero(floats);
    for (const float* end = is_scaled ? std::min(last, a + left.stretch / 2 * lanes) : last; a != end;) {
#pragma GCC unroll 4
      for (int64_t pair = 0; pair < 4; ++pair, a += lanes, b += lanes)
        add_pair<Dot, vectors, prefetches>(sums, a, b, step);
    }
#pragma GCC unroll 24
    for (int64_t i = 0; i < count; ++i) {
      float* place = out + i / vectors * stride + i % vectors * lanes;
      if constexpr (is_scaled) {
        const Vector whole = hn::ConvertTo(floats, hn::BitCast(integers, sums[i]));
        const Vector terms = whole * load(right.scales + i % vectors * step + scale);
        store(hn::MulAdd(terms, splat(left.scales[scale + i / vectors]), accumulate ? load(place) : splat(0)), place);
      } else {
        store(accumulate ? sums[i] + load(place) : sums[i], place);
      }
    }
  }
}

// The patches of up to `patch_rows` rows of the output.
template <class Dot>
HWY_NOINLINE HWY_FLATTEN void multiply_pair_strip(const Tensor& out, const Pairs left, const Pairs right,
                                                  bool accumulate) {
  std::array<float, patch_rows * patch_columns> edge;
  for (int64_t column = 0; column < out.columns;) {
    const int64_t rest = out.columns - column;
    // A single vector has too few sums to keep the CPU busy, so none is left over.
    const int64_t columns = rest > patch_columns && rest <= 4 * lanes ? 2 * lanes : std::min(patch_columns, rest);
    const bool whole = out.rows == patch_rows && columns % lanes == 0;
    float* sums = reinterpret_cast<float*>(out.data) + column;
    // The next patch's arrive from memory while this one runs.
    for (int64_t r = 0; r < out.rows; ++r) {
      for (int64_t c = 0; c < columns; c += 16) __builtin_prefetch(sums + r * out.stride + columns + c);
    }
    if (!whole && accumulate) {
      edge.fill(0);
      for (int64_t r = 0; r < out.rows; ++r) std::copy_n(sums + r * out.stride, columns, &edge[r * patch_columns]);
    }
    with_patch_vectors(columns, [&](auto vectors) {
      multiply_pair_patch<Dot, vectors, prefetches_block>(
          whole ? sums : edge.data(), whole ? out.stride : patch_columns, left, right.from_line(column), accumulate);
    });
    for (int64_t r = 0; r < out.rows && !whole; ++r)
      std::copy_n(&edge[r * patch_columns], columns, sums + r * out.stride);
    column += columns;
  }
}

// For factors that are already in the cache. Their sizes leave no edges.
template <class Dot>
HWY_NOINLINE HWY_FLATTEN void multiply_pairs_in_cache(const Tensor& out, const Pairs left, const Pairs right,
                                                      bool accumulate) {
  for_patch_columns(out, [&](int64_t column, auto vectors) {
    const Pairs panel = right.from_line(column);
    const int64_t stride = out.stride;
    float* sums = out.row<float>() + column;
    for (int64_t row = 0, rows = out.rows; row < rows; row += patch_rows)
      multiply_pair_patch<Dot, vectors>(sums + row * stride, stride, left.from_line(row), panel, accumulate);
  });
}

// The functions of one arithmetic.
struct PairKernels {
  explicit PairKernels(Arithmetic arithmetic) {
    with_dot(arithmetic, [&]<class Dot>(Dot) {
      pack = pack_pairs<typename Dot::Format>;
      multiply_strip = multiply_pair_strip<Dot>;
      multiply_in_cache = multiply_pairs_in_cache<Dot>;
    });
  }

  Pairs pack_left(float* memory, const Factor& a, int64_t stretch = usual_stretch) const {
    return pack(memory, a, Side::left, stretch);
  }
  Pairs pack_right(float* memory, const Factor& b, int64_t stretch = usual_stretch) const {
    return pack(memory, {b.stored, !b.transposed, b.nf4}, Side::right, stretch);
  }

  Pairs (*pack)(float* memory, const Factor& by_line, Side side, int64_t stretch) = nullptr;
  void (*multiply_strip)(const Tensor& out, Pairs left, Pairs right, bool accumulate) = nullptr;
  void (*multiply_in_cache)(const Tensor& out, Pairs left, Pairs right, bool accumulate) = nullptr;
};

class PairProduct {
 public:
  static constexpr int64_t most_depth = 1024;

  PairProduct(Carver& memory, int64_t most_rows, Arithmetic arithmetic)
      : kernels_(arithmetic),
        left_(memory.take(DType::fp32, round_up(most_rows, lanes), Pairs::floats_per_line(most_depth, short_stretch))),
        right_(memory.take(DType::fp32, 1, most_block_bytes / size_of(DType::fp32))) {}

  // The depth is packed in equal parts of whole stretches, which follow from it alone.
  static int64_t part_of(int64_t depth) {
    return round_up(divide_up(depth, divide_up(depth, most_depth)), usual_stretch);
  }

  // As PackedProduct::multiply.
  template <class SumsAt, class Finish>
  void multiply(const Factor& a, const Factor& b, bool accumulate, const SumsAt& sums_at, const Finish& finish) const {
    const int64_t part = part_of(b.rows());
    const int64_t stretch = stretch_for(b.rows());
    const int64_t block = block_columns(Pairs::floats_per_line(std::min(part, b.rows()), stretch), b.columns());
    for (int64_t first = 0; first < b.rows(); first += part) {
      const int64_t depth = std::min(part, b.rows() - first);
      const Pairs left = kernels_.pack_left(left_.row<float>(), a.column_range(first, depth), stretch);
      for (int64_t column = 0; column < b.columns(); column += block) {
        const int64_t columns = std::min(block, b.columns() - column);
        const Pairs right =
            kernels_.pack_right(right_.row<float>(), b.row_range(first, depth).column_range(column, columns), stretch);
        for (int64_t row = 0; row < a.rows(); row += patch_rows) {
          const int64_t rows = std::min(patch_rows, a.rows() - row);
          kernels_.multiply_strip(sums_at(row, rows, column, columns), left.from_line(row), right,
                                  accumulate || first > 0);
          if (first + depth == b.rows()) finish(row, rows, column, columns);
        }
      }
    }
  }

 private:
  PairKernels kernels_;
  Tensor left_;
  Tensor right_;
};

}  // namespace shardwise::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
