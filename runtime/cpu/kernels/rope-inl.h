// Rotary positions: the elements of each head turn in pairs, by an angle that grows with the position.
#if defined(SHARDWISE_KERNELS_ROPE_TOGGLE) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDWISE_KERNELS_ROPE_TOGGLE
#undef SHARDWISE_KERNELS_ROPE_TOGGLE
#else
#define SHARDWISE_KERNELS_ROPE_TOGGLE
#endif

#include "runtime/cpu/kernels/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardwise::HWY_NAMESPACE {

inline void rotate(Workers& workers, const Tensor& out, const Tensor& in, const Rope& rope, bool backward) {
  const int64_t half = std::ssize(rope.frequencies);
  expect(half <= Rope::most_frequencies, "a head is too large for rotary positions");
  with_type(in.type, [&]<class Element>(Element) {
    workers.for_rows(in, [&](int64_t token) {
      std::array<float, Rope::most_frequencies> cosines{};
      std::array<float, Rope::most_frequencies> sines{};
      const auto position = static_cast<float>(*rope.positions.row<int32_t>(token));
      for (int64_t j = 0; j < half; ++j) ::sincosf(position * rope.frequencies[j], &sines[j], &cosines[j]);
      for (int64_t head = 0; head < in.columns; head += rope.head_stride()) {
        const Element* x = in.row<Element>(token) + head;
        Element* y = out.row<Element>(token) + head;
        for_vectors(half, [&](int64_t j, int64_t n) {
          const Vector cosine = load(&cosines[j]) * splat(rope.scale);
          const Vector sine = load(&sines[j]) * splat(backward ? -rope.scale : rope.scale);
          const Vector a = load(x + j, n);
          const Vector b = load(x + half + j, n);
          store(hn::NegMulAdd(b, sine, a * cosine), y + j, n);
          store(hn::MulAdd(a, sine, b * cosine), y + half + j, n);
        });
      }
    });
  });
}

}  // namespace shardwise::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
