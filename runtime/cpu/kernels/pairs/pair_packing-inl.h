// Copies a factor of a matrix multiplication into pairs of 16-bit values, and finds the scales of int16. A line is a
// row of the left factor or a column of the right one. What a line becomes depends on no other line.
#if defined(SHARDWISE_KERNELS_PAIR_PACKING_TOGGLE) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDWISE_KERNELS_PAIR_PACKING_TOGGLE
#undef SHARDWISE_KERNELS_PAIR_PACKING_TOGGLE
#else
#define SHARDWISE_KERNELS_PAIR_PACKING_TOGGLE
#endif

#include "runtime/cpu/kernels/nf4-inl.h"
#include "runtime/cpu/kernels/pairs/pair_formats-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardwise::HWY_NAMESPACE {

// A packed factor. Each group of `lanes` lines has a vector for each pair of the depth, and then one for each stretch
// with its scales. Both the lines and the depth are padded with zeros.
struct Pairs {
  static constexpr int64_t depth_multiple = 2 * lanes;

  static constexpr int64_t floats_per_line(int64_t depth, int64_t stretch = usual_stretch) {
    return round_up(depth, depth_multiple) / 2 + divide_up(depth, stretch);
  }
  static Pairs at(float* memory, int64_t depth, int64_t stretch = usual_stretch) {
    const int64_t padded = round_up(depth, depth_multiple);
    return {memory, memory + padded / 2 * lanes, floats_per_line(depth, stretch) * lanes, padded, stretch};
  }

  // From a line on, with which a group starts or, in a left factor, a patch.
  Pairs from_line(int64_t line) const {
    const int64_t offset = line / lanes * group_step + line % lanes;
    return {values + offset, scales + offset, group_step, depth, stretch};
  }
  // Of a factor that has a single stretch.
  Pairs depth_range(int64_t first, int64_t count) const {
    return {values + first / 2 * lanes, scales, group_step, count, stretch};
  }

  float* values = nullptr;
  float* scales = nullptr;
  int64_t group_step = 0;
  int64_t depth = 0;
  int64_t stretch = 0;
};

// A stretch's sum is multiplied by the right factor's scale first. These units keep that near the right norm, so that
// it cannot overflow where the norms do not.
enum class Side : uint8_t { left, right };
constexpr float scale_unit(Side side) { return side == Side::left ? 1 : 1 / (packed_norm * packed_norm); }

// The larger of two sums of squares. As integers they have the same order, and NaN comes last.
HWY_INLINE Vector larger(Vector a, Vector b) {
  return hn::BitCast(floats, hn::Max(hn::BitCast(words, a), hn::BitCast(words, b)));
}

// Writes the scales of a stretch of `lanes` lines, and returns the factors that bring it to `packed_norm`. Where the
// sum of squares has left fp32's range, or nearly, squares_of(shifts) finds it again from values times `shifts`.
template <class SquaresOf>
HWY_INLINE Vector find_scales(float* scales, Side side, Vector squares, const SquaresOf& squares_of) {
  constexpr float least_norm = 0x1p-95F;  // whose scale is still a normal number
  const auto is_small = hn::Lt(squares, splat(0x1p-80F));
  const auto is_large = hn::Gt(squares, splat(0x1p80F));
  Vector norms = hn::Sqrt(squares);
  if (HWY_UNLIKELY(!hn::AllFalse(floats, hn::Or(is_small, is_large)))) {
    const Vector shifts = hn::IfThenElse(is_small, splat(0x1p80F), hn::IfThenElse(is_large, splat(0x1p-80F), splat(1)));
    norms = hn::Sqrt(squares_of(shifts)) / shifts;
    norms = hn::IfThenElse(hn::Lt(norms, splat(least_norm)), splat(least_norm), norms);
  }
  // A norm that is not finite makes the scale NaN, and so every result that it has a part in.
  store(hn::MulAdd(norms, splat(0), norms * splat(scale_unit(side))), scales);
  return splat(packed_norm) / norms;
}

// The elements of a stored matrix as vectors, with zeros beyond its edges. Packing visits only such an edge with
// `checks`.
template <class Element, bool checks>
struct StoredElements {
  HWY_INLINE Vector operator()(int64_t row, int64_t column) const {
    const Element* place = first + row * stride + column;
    if constexpr (!checks) return load(place);
    return row < rows && column < columns ? load(place, std::min(lanes, columns - column)) : splat(0);
  }
  HWY_INLINE void prefetch(int64_t row, int64_t column) const { __builtin_prefetch(first + row * stride + column); }

  const Element* first;
  int64_t stride, rows, columns;
};

// The same for a matrix in NF4, whose rows are whole vectors.
struct Nf4Elements {
  HWY_INLINE Vector operator()(int64_t row, int64_t column) const {
    return row < rows && column < columns ? dequantized(blocks, first + row * stride + column) : splat(0);
  }
  HWY_INLINE void prefetch(int64_t /*row*/, int64_t /*column*/) const {}

  const Nf4Block* blocks;
  int64_t first, stride, rows, columns;
};

// One stretch of up to `most_lines_across` lines that lie side by side: `source` is [depth, lines]. The CPU cannot
// prefetch short rows, so several are read at once.
constexpr int64_t most_lines_across = 384;
template <class Format, class Source>
HWY_NOINLINE HWY_FLATTEN void pack_stretch_across(const Pairs to, Side side, const Source source, int64_t lines) {
  constexpr int64_t rows_at_once = 8;
  std::array<float, most_lines_across> factors;
  if constexpr (Format::is_scaled) {
    std::array<std::array<float, most_lines_across>, 2> halves_squares;  // of the even and the odd rows
    for (int64_t first = 0; first < to.depth; first += rows_at_once) {
      for (int64_t line = 0; line < lines; line += lanes) {
        const auto so_far = [&](int half) { return first == 0 ? splat(0) : load(&halves_squares[half][line]); };
        Vector squares[2] = {so_far(0), so_far(1)};
#pragma GCC unroll 8
        for (int64_t k = 0; k < rows_at_once; ++k) {
          const Vector values = source(first + k, line);
          squares[k % 2] = hn::MulAdd(values, values, squares[k % 2]);
        }
        store(squares[0], &halves_squares[0][line]);
        store(squares[1], &halves_squares[1][line]);
      }
    }
    for (int64_t line = 0; line < lines; line += lanes) {
      const auto squares_of = [&](Vector shifts) {
        Vector squares[2] = {splat(0), splat(0)};
        for (int64_t k = 0; k < to.depth; ++k) {
          const Vector values = source(k, line) * shifts;
          squares[k % 2] = hn::MulAdd(values, values, squares[k % 2]);
        }
        return larger(squares[0], squares[1]);
      };
      const Vector squares = larger(load(&halves_squares[0][line]), load(&halves_squares[1][line]));
      store(find_scales(to.from_line(line).scales, side, squares, squares_of), &factors[line]);
    }
  }
  for (int64_t first = 0; first < to.depth; first += rows_at_once) {
    float* place = to.values + first / 2 * lanes;
    for (int64_t line = 0; line < lines; line += lanes, place += to.group_step) {
      const Vector factor = Format::is_scaled ? load(&factors[line]) : splat(1);
#pragma GCC unroll 4
      for (int64_t k = 0; k < rows_at_once; k += 2) {
        source.prefetch(first + k + rows_at_once, line);
        source.prefetch(first + k + rows_at_once + 1, line);
        store(Format::zipped(Format::scaled(source(first + k, line), factor),
                             Format::scaled(source(first + k + 1, line), factor)),
              place + k / 2 * lanes);
      }
    }
  }
}

using VectorSquare = Vector[lanes];  // std::array would drop the vector's attributes

// Lane i of the result is the larger of the sums over the two halves of vector i.
HWY_INLINE Vector larger_half_sums(VectorSquare& vectors) {
#pragma GCC unroll 4
  for (int64_t count = lanes / 2; count > 1; count /= 2) {
#pragma GCC unroll 8
    for (int64_t i = 0; i < count; ++i) {
      vectors[i] = hn::ConcatEven(floats, vectors[2 * i + 1], vectors[2 * i]) +
                   hn::ConcatOdd(floats, vectors[2 * i + 1], vectors[2 * i]);
    }
  }
  return larger(hn::ConcatEven(floats, vectors[1], vectors[0]), hn::ConcatOdd(floats, vectors[1], vectors[0]));
}

HWY_INLINE void transpose_square(VectorSquare& vectors) {
#pragma GCC unroll 4
  for (int64_t round = 1; round < lanes; round *= 2) {
    VectorSquare next;
#pragma GCC unroll 8
    for (int64_t i = 0; i < lanes / 2; ++i) {
      next[i] = hn::ConcatEven(floats, vectors[2 * i + 1], vectors[2 * i]);
      next[i + lanes / 2] = hn::ConcatOdd(floats, vectors[2 * i + 1], vectors[2 * i]);
    }
#pragma GCC unroll 16
    for (int64_t i = 0; i < lanes; ++i) vectors[i] = next[i];
  }
}

// One stretch of one group of lines that lie below each other: `source` is [lanes, depth].
template <class Format, class Source>
HWY_NOINLINE HWY_FLATTEN void pack_stretch_along(const Pairs to, Side side, const Source source) {
  std::array<float, lanes> factors{};
  VectorSquare vectors;
  if constexpr (Format::is_scaled) {
    const auto sum_squares = [&](const auto& shifted) {
#pragma GCC unroll 16
      for (Vector& squares : vectors) squares = splat(0);
      for (int64_t k = 0; k < to.depth; k += lanes) {
#pragma GCC unroll 16
        for (int64_t line = 0; line < lanes; ++line) {
          const Vector values = shifted(source(line, k), line);
          vectors[line] = hn::MulAdd(values, values, vectors[line]);
        }
      }
      return larger_half_sums(vectors);
    };
    const auto squares_of = [&](Vector shifts) {
      store(shifts, factors.data());
      return sum_squares([&](Vector values, int64_t line) { return values * splat(factors[line]); });
    };
    const Vector squares = sum_squares([](Vector values, int64_t /*line*/) { return values; });
    store(find_scales(to.scales, side, squares, squares_of), factors.data());
  }
  for (int64_t k = 0; k < to.depth; k += 2 * lanes) {
#pragma GCC unroll 16
    for (int64_t line = 0; line < lanes; ++line) {
      source.prefetch(line, k + usual_stretch);
      source.prefetch(line, k + usual_stretch + lanes);
      const Vector factor = splat(factors[line]);
      vectors[line] =
          Format::neighbours(Format::scaled(source(line, k), factor), Format::scaled(source(line, k + lanes), factor));
    }
    transpose_square(vectors);
#pragma GCC unroll 16
    for (int64_t pair = 0; pair < lanes; ++pair) store(vectors[pair], to.values + (k / 2 + pair) * lanes);
  }
}

// `by_line` has the lines as its rows.
template <class Format>
Pairs pack_pairs(float* memory, const Factor& by_line, Side side, int64_t stretch) {
  const Pairs all = Pairs::at(memory, by_line.columns(), stretch);
  const int64_t band = by_line.transposed ? most_lines_across : lanes;
  with_type(by_line.stored.type, [&]<class Element>(Element) {
    for (int64_t line = 0; line < by_line.rows(); line += band) {
      for (int64_t first = 0; first < all.depth; first += stretch) {
        const int64_t lines = std::min(band, by_line.rows() - line);
        const int64_t depth = std::min(stretch, by_line.columns() - first);
        Pairs to = all.from_line(line).depth_range(first, round_up(depth, Pairs::depth_multiple));
        to.scales += first / stretch * lanes;
        const Tensor part = by_line.row_range(line, lines).column_range(first, depth).stored;
        const auto pack = [&](const auto& source) {
          by_line.transposed ? pack_stretch_across<Format>(to, side, source, lines)
                             : pack_stretch_along<Format>(to, side, source);
        };
        const Element* start = part.row<Element>();
        if (by_line.nf4 != nullptr) {
          pack(Nf4Elements{reinterpret_cast<const Nf4Block*>(by_line.nf4),
                           start - reinterpret_cast<const Element*>(by_line.nf4), part.stride, part.rows,
                           part.columns});
        } else if (depth == to.depth && lines % lanes == 0) {
          pack(StoredElements<Element, false>{start, part.stride, part.rows, part.columns});
        } else {
          pack(StoredElements<Element, true>{start, part.stride, part.rows, part.columns});
        }
      }
    }
  });
  return all;
}

}  // namespace shardwise::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
