// The innermost loop of every fp32 matrix multiplication: a patch of the output, held in registers while the depth runs
// through. Each element is one chain of multiply-adds in the order of the depth, so its bits do not depend on where it
// lies.
#if defined(SHARDWISE_KERNELS_PATCH_TOGGLE) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDWISE_KERNELS_PATCH_TOGGLE
#undef SHARDWISE_KERNELS_PATCH_TOGGLE
#else
#define SHARDWISE_KERNELS_PATCH_TOGGLE
#endif

#include "runtime/cpu/kernels/copy-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardwise::HWY_NAMESPACE {

// The sums take three quarters of the registers: 4 x 24 of AVX2's 16, or 8 x 48 of AVX-512's 32.
constexpr int64_t patch_rows = lanes / 2;
constexpr int64_t patch_vectors = 3;
constexpr int64_t patch_columns = patch_vectors * lanes;

// What a patch multiplies. Element (r, k) of the left factor is a[r * a_row + k * a_depth], and row k of the right one
// starts at b + k * b_depth.
struct Strips {
  const float* a;
  int64_t a_row;
  int64_t a_depth;
  const float* b;
  int64_t b_depth;
  int64_t depth;
};

// out = a b, or += with `accumulate`. Inlined, so that strides which are constants stay so. `prefetches` asks for
// the right factor ahead of its use.
template <int64_t vectors, bool prefetches = false>
HWY_INLINE void multiply_patch(float* out, int64_t stride, const Strips& strips, bool accumulate) {
  constexpr int64_t count = patch_rows * vectors;
  Vector sums[count];  // std::array would drop the vector's attributes
#pragma GCC unroll 24
  for (Vector& sum : sums) sum = hn::Zero(floats);
  const float* a = strips.a;
  const float* b = strips.b;
#pragma GCC unroll 4
  for (const float* end = b + strips.depth * strips.b_depth; b != end; a += strips.a_depth, b += strips.b_depth) {
#pragma GCC unroll 3
    for (int64_t i = 0; prefetches && i < vectors; ++i) __builtin_prefetch(b + 8 * strips.b_depth + i * lanes);
#pragma GCC unroll 24
    for (int64_t i = 0; i < count; ++i) {
      sums[i] = hn::MulAdd(splat(a[i / vectors * strips.a_row]), load(b + i % vectors * lanes), sums[i]);
    }
  }
#pragma GCC unroll 24
  for (int64_t i = 0; i < count; ++i) {
    float* place = out + i / vectors * stride + i % vectors * lanes;
    store(accumulate ? sums[i] + load(place) : sums[i], place);
  }
}

// body(vectors), with a constant that is the fewest vectors which hold `columns`, or all of a patch's.
template <class Body>
HWY_FLATTEN HWY_INLINE void with_patch_vectors(int64_t columns, const Body& body) {
  if (columns > 2 * lanes) return body(std::integral_constant<int64_t, 3>{});
  if (columns > lanes) return body(std::integral_constant<int64_t, 2>{});
  body(std::integral_constant<int64_t, 1>{});
}

// body(first column, vectors), for each column of patches in an output without edges.
template <class Body>
HWY_FLATTEN HWY_INLINE void for_patch_columns(const Tensor& out, const Body& body) {
  expect(out.rows % patch_rows == 0 && out.columns % lanes == 0, "a product in the cache has edges");
  for (int64_t column = 0; column < out.columns;) {
    const int64_t left = out.columns - column;
    // A single vector has too few sums to keep the CPU busy, so none is left over.
    with_patch_vectors(left == 4 * lanes ? 2 * lanes : left, [&](auto vectors) {
      body(column, vectors);
      column += vectors * lanes;
    });
  }
}

// For fp32 factors that are already in the cache, and so are read where they lie. Their sizes leave no edges.
template <bool transposed>
HWY_NOINLINE HWY_FLATTEN void multiply_in_cache(const Tensor& out, const Tensor& a, const Tensor& b, bool accumulate) {
  const int64_t rows = out.rows;
  const int64_t stride = out.stride;
  for_patch_columns(out, [&](int64_t column, auto vectors) {
    Strips strips{
        a.row<float>(), transposed ? 1 : a.stride, transposed ? a.stride : 1, b.row<float>() + column, b.stride,
        b.rows};
    float* sums = out.row<float>() + column;
    for (int64_t row = 0; row < rows; row += patch_rows, strips.a += patch_rows * strips.a_row) {
      multiply_patch<vectors>(sums + row * stride, stride, strips, accumulate);
    }
  });
}

}  // namespace shardwise::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
