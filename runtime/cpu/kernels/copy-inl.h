// Copies between types, and the lookups of embeddings.
#if defined(SHARDWISE_KERNELS_COPY_TOGGLE) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDWISE_KERNELS_COPY_TOGGLE
#undef SHARDWISE_KERNELS_COPY_TOGGLE
#else
#define SHARDWISE_KERNELS_COPY_TOGGLE
#endif

#include "runtime/cpu/kernels/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardwise::HWY_NAMESPACE {

// On the calling thread.
inline void convert_block(const Tensor& to, const Tensor& from) {
  with_type(to.type, [&]<class To>(To) {
    with_type(from.type, [&]<class From>(From) {
      for (int64_t row = 0; row < to.rows; ++row) {
        To* out = to.row<To>(row);
        const From* in = from.row<From>(row);
        for_vectors(to.columns, [=](int64_t i, int64_t n) { store(load(in + i, n), out + i, n); });
      }
    });
  });
}

// The same, for short rows that lie far apart in memory. The CPU cannot prefetch those, so several are read at once
// while the next are asked for.
inline void fetch_block(const Tensor& to, const Tensor& from) {
  constexpr int64_t rows_at_once = 4;
  const int64_t out_stride = to.stride;
  const int64_t in_stride = from.stride;
  with_type(to.type, [&]<class To>(To) {
    with_type(from.type, [&]<class From>(From) {
      for (int64_t first = 0; first < to.rows; first += rows_at_once) {
        To* out = to.row<To>(first);
        const From* in = from.row<From>(first);
        const int64_t rows = std::min(rows_at_once, to.rows - first);
        for_vectors(to.columns, [=](int64_t i, int64_t n) {
          for (int64_t row = 0; row < rows; ++row) {
            __builtin_prefetch(in + (row + rows_at_once) * in_stride + i);
            store(load(in + row * in_stride + i, n), out + row * out_stride + i, n);
          }
        });
      }
    });
  });
}

// Each run of four lanes goes `step` elements after the one before.
template <class Tag>
HWY_INLINE void store_fours(Tag tag, hn::Vec<Tag> values, float* to, int64_t step) {
  if constexpr (hn::MaxLanes(Tag{}) == 4) {
    hn::StoreU(values, tag, to);
  } else {
    const hn::Half<Tag> half;
    store_fours(half, hn::LowerHalf(half, values), to, step);
    store_fours(half, hn::UpperHalf(half, values), to + static_cast<int64_t>(hn::MaxLanes(Tag{})) / 8 * step, step);
  }
}

// Into the top left corner of `to`, which is fp32. On the calling thread.
inline void transpose_block(const Tensor& to, const Tensor& from) {
  with_type(from.type, [&]<class Element>(Element) {
    const int64_t rows = from.rows / 4 * 4;
    const int64_t columns = from.columns / lanes * lanes;
    const int64_t in_stride = from.stride;
    const int64_t out_stride = to.stride;
    for (int64_t row = 0; row < rows; row += 4) {
      const Element* in = from.row<Element>(row);
      float* out = to.row<float>() + row;
      // Interleaving works within runs of four lanes, and two rounds of it turn each 4 x 4 square over.
      for (int64_t column = 0; column < columns; column += lanes, in += lanes, out += lanes * out_stride) {
#pragma GCC unroll 4
        for (int64_t ahead = 4; ahead < 8; ++ahead) __builtin_prefetch(in + ahead * in_stride);
        const Vector row0 = load(in);
        const Vector row1 = load(in + in_stride);
        const Vector row2 = load(in + 2 * in_stride);
        const Vector row3 = load(in + 3 * in_stride);
        const Vector even_low = hn::InterleaveLower(floats, row0, row2);
        const Vector odd_low = hn::InterleaveLower(floats, row1, row3);
        const Vector even_high = hn::InterleaveUpper(floats, row0, row2);
        const Vector odd_high = hn::InterleaveUpper(floats, row1, row3);
        store_fours(floats, hn::InterleaveLower(floats, even_low, odd_low), out, 4 * out_stride);
        store_fours(floats, hn::InterleaveUpper(floats, even_low, odd_low), out + out_stride, 4 * out_stride);
        store_fours(floats, hn::InterleaveLower(floats, even_high, odd_high), out + 2 * out_stride, 4 * out_stride);
        store_fours(floats, hn::InterleaveUpper(floats, even_high, odd_high), out + 3 * out_stride, 4 * out_stride);
      }
    }
    for (int64_t row = 0; row < from.rows; ++row) {
      for (int64_t column = row < rows ? columns : 0; column < from.columns; ++column) {
        to.row<float>(column)[row] = hn::GetLane(load(from.row<Element>(row) + column, 1));
      }
    }
  });
}

inline void convert(Workers& workers, const Tensor& to, const Tensor& from) {
  workers.for_runs(to, [&](int64_t row, int64_t first, int64_t count) {
    convert_block(to.row_range(row, 1).column_range(first, count), from.row_range(row, 1).column_range(first, count));
  });
}

inline void copy(Workers& workers, const Tensor& to, const Tensor& from) {
  expect(to.bytes() == from.bytes(), "a copy's two sides differ in size");
  workers.for_runs(to.reshaped(1, to.elements()), [&](int64_t /*row*/, int64_t first, int64_t count) {
    const int64_t size = size_of(to.type);
    std::memcpy(to.data + first * size, from.data + first * size, count * size);
  });
}

inline void zero(Workers& workers, const Tensor& tensor) {
  workers.for_runs(tensor, [&](int64_t row, int64_t first, int64_t count) {
    std::memset(tensor.row(row) + first * size_of(tensor.type), 0, count * size_of(tensor.type));
  });
}

template <class Sum, class Term>
HWY_INLINE void add_row(Sum* sums, const Term* terms, int64_t length) {
  for_vectors(length, [=](int64_t i, int64_t n) { store(load(sums + i, n) + load(terms + i, n), sums + i, n); });
}

inline void transpose(Workers& workers, const Tensor& to, const Tensor& from, bool accumulate) {
  constexpr int64_t side = 64;
  const int64_t across = divide_up(from.columns, side);
  workers.for_each(divide_up(from.rows, side) * across, [&](int64_t task) {
    const int64_t row = task / across * side;
    const int64_t column = task % across * side;
    const int64_t rows = std::min(side, from.rows - row);
    const int64_t columns = std::min(side, from.columns - column);
    std::array<float, side * side> memory;
    const Tensor turned = Tensor::dense(memory.data(), DType::fp32, columns, rows);
    const Tensor target = to.row_range(column, columns).column_range(row, rows);
    transpose_block(turned, from.row_range(row, rows).column_range(column, columns));
    for (int64_t r = 0; accumulate && r < columns; ++r) add_row(turned.row<float>(r), target.row<float>(r), rows);
    convert_block(target, turned);
  });
}

inline int64_t table_row(const Tensor& table, const Tensor& ids, int64_t token) {
  const int64_t id = *ids.row<int32_t>(token);
  expect(id >= 0 && id < table.rows, "an id lies outside its embedding table");
  return id;
}

inline void embed(Workers& workers, const Tensor& out, const Tensor& table, const Tensor& ids, bool accumulate) {
  with_type(out.type, [&]<class Element>(Element) {
    workers.for_rows(out, [&](int64_t token) {
      const Element* entry = table.row<Element>(table_row(table, ids, token));
      if (accumulate) return add_row(out.row<Element>(token), entry, out.columns);
      std::copy_n(entry, out.columns, out.row<Element>(token));
    });
  });
}

inline void sum_rows(Workers& workers, const Tensor& out, const Tensor& in, const RowSums& sums) {
  with_type(out.type, [&]<class Element>(Element) {
    workers.for_rows(out, [&](int64_t row) {
      const int64_t first = sums.offsets ? *sums.offsets.row<int32_t>(row) : row;
      const int64_t end = sums.offsets ? *sums.offsets.row<int32_t>(row + 1) : row + 1;
      const int32_t* members = sums.members.row<int32_t>();
      const float* factors = sums.factors.row<float>();
      const Element* terms = in.row<Element>();
      const int64_t stride = in.stride;
      Element* result = out.row<Element>(row);
      for_vectors(out.columns, [=](int64_t i, int64_t n) {
        Vector sum = splat(0);
        for (int64_t place = first; place < end; ++place) {
          const int64_t member = members != nullptr ? members[place] : place;
          sum = hn::MulAdd(splat(factors != nullptr ? factors[member] : 1), load(terms + member * stride + i, n), sum);
        }
        store(sum, result + i, n);
      });
    });
  });
}

// Threads share out the columns, so that a repeated id is summed in token order.
inline void embed_backward(Workers& workers, const Tensor& table_gradient, const Tensor& ids,
                           const Tensor& out_gradient, int32_t skipped) {
  with_type(out_gradient.type, [&]<class Element>(Element) {
    workers.for_column_bands(out_gradient, [&](int64_t first, int64_t count) {
      for (int64_t token = 0; token < out_gradient.rows; ++token) {
        if (*ids.row<int32_t>(token) == skipped) continue;
        float* entry = table_gradient.row<float>(table_row(table_gradient, ids, token));
        add_row(entry + first, out_gradient.row<Element>(token) + first, count);
      }
    });
  });
}

}  // namespace shardwise::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
