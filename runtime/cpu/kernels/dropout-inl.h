// Dropout: random.h's mask, a vector at a time.
#if defined(SHARDWISE_KERNELS_DROPOUT_TOGGLE) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDWISE_KERNELS_DROPOUT_TOGGLE
#undef SHARDWISE_KERNELS_DROPOUT_TOGGLE
#else
#define SHARDWISE_KERNELS_DROPOUT_TOGGLE
#endif

#include "runtime/cpu/kernels/vector-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardwise::HWY_NAMESPACE {

class DropoutMask {
 public:
  explicit DropoutMask(const Dropout& dropout)
      : threshold_(dropout_threshold(dropout.probability)), scale_(1 / (1 - dropout.probability)) {}

  static uint64_t key_of(const Dropout& dropout, int64_t token) {
    return dropout.probability > 0 ? child_key(*dropout.keys.row<uint64_t>(token), dropout.site) : 0;
  }

  bool drops() const { return threshold_ != 0; }
  // Drops or rescales each element by its random bits.
  HWY_INLINE Vector operator()(Vector values, Bits bits) const {
    const auto dropped = hn::Lt(hn::BitCast(integers, hn::ShiftRight<8>(bits)), hn::Set(integers, threshold_));
    return hn::IfThenZeroElse(hn::RebindMask(floats, dropped), values * splat(scale_));
  }

 private:
  int32_t threshold_;
  float scale_;
};

inline void dropout_add(Workers& workers, const Tensor& out, const Tensor& in, const Tensor& residual,
                        const Dropout& dropout) {
  with_type(in.type, [&]<class Element>(Element) {
    workers.for_rows(in, [&](int64_t token) {
      const DropoutMask mask(dropout);
      const uint64_t key = DropoutMask::key_of(dropout, token);
      const Element* x = in.row<Element>(token);
      const Element* added = residual ? residual.row<Element>(token) : nullptr;
      Element* y = out.row<Element>(token);
      const Vector scale = splat(dropout.scale);
      for_vectors(in.columns, [=](int64_t i, int64_t n) {
        Vector kept = load(x + i, n) * scale;
        if (mask.drops()) kept = mask(kept, random_words(key, i));
        store(added != nullptr ? kept + load(added + i, n) : kept, y + i, n);
      });
    });
  });
}

}  // namespace shardwise::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
