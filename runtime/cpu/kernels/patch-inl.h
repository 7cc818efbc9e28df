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

// 6 x 16 of AVX2's 16 registers, or 12 x 32 of AVX-512's 32. An edge takes one or two thirds of the rows.
constexpr int64_t patch_vectors = 2;
constexpr int64_t patch_columns = patch_vectors * lanes;
constexpr int64_t patch_third = lanes / 4;
constexpr int64_t patch_rows = 3 * patch_third;

// What a patch multiplies. Element (r, k) of the left factor is a[r * a_row + k * a_depth], and row k of the right one
// starts at b + k * b_depth. Both must be readable up to a whole third of rows and a whole patch of columns.
struct Strips {
  const float* a;
  int64_t a_row;
  int64_t a_depth;
  const float* b;
  int64_t b_depth;
  int64_t depth;
};

// out = a b, or += with `accumulate`. Inlined, so that strides which are constants stay so.
template <int64_t rows>
HWY_INLINE void multiply_patch(float* out, int64_t stride, const Strips& strips, bool accumulate) {
  constexpr int64_t count = rows * patch_vectors;
  Vector sums[count];  // std::array would drop the vector's attributes
#pragma GCC unroll 24
  for (Vector& sum : sums) sum = hn::Zero(floats);
  const float* a = strips.a;
  const float* b = strips.b;
#pragma GCC unroll 4
  for (const float* end = b + strips.depth * strips.b_depth; b != end; a += strips.a_depth, b += strips.b_depth) {
#pragma GCC unroll 24
    for (int64_t i = 0; i < count; ++i) {
      sums[i] = hn::MulAdd(splat(a[i / patch_vectors * strips.a_row]), load(b + i % patch_vectors * lanes), sums[i]);
    }
  }
#pragma GCC unroll 24
  for (int64_t i = 0; i < count; ++i) {
    float* place = out + i / patch_vectors * stride + i % patch_vectors * lanes;
    store(accumulate ? sums[i] + load(place) : sums[i], place);
  }
}

// body(rows), with a constant that is the fewest thirds of a patch which hold `wanted` rows, or all three.
template <class Body>
HWY_FLATTEN HWY_INLINE void with_patch_rows(int64_t wanted, const Body& body) {
  if (wanted > 2 * patch_third) return body(std::integral_constant<int64_t, patch_rows>{});
  if (wanted > patch_third) return body(std::integral_constant<int64_t, 2 * patch_third>{});
  body(std::integral_constant<int64_t, patch_third>{});
}

// For fp32 factors that are already in the cache, and so are read where they lie. Their sizes leave no edges.
inline HWY_NOINLINE HWY_FLATTEN void multiply_in_cache(const Tensor& out, const Factor& a, const Tensor& b,
                                                       bool accumulate) {
  expect(out.rows % patch_third == 0 && out.columns % patch_columns == 0, "a product in the cache has edges");
  const int64_t a_row = a.transposed ? 1 : a.stored.stride;
  Strips strips{a.stored.row<float>(), a_row, a.transposed ? a.stored.stride : 1, nullptr, b.stride, b.rows};
  const float* right = b.row<float>();
  const int64_t columns = out.columns;
  const int64_t stride = out.stride;
  for (int64_t row = 0; row < out.rows; row += patch_rows, strips.a += patch_rows * a_row) {
    float* sums = out.row<float>(row);
    with_patch_rows(out.rows - row, [&](auto rows) {
      for (int64_t column = 0; column < columns; column += patch_columns) {
        strips.b = right + column;
        multiply_patch<rows>(sums + column, stride, strips, accumulate);
      }
    });
  }
}

}  // namespace shardwise::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
