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
  DropoutMask(const Dropout& dropout, int64_t token)
      : key_(dropout.probability > 0 ? child_key(*dropout.keys.row<uint64_t>(token), dropout.site) : 0),
        threshold_(dropout_threshold(dropout.probability)),
        scale_(1 / (1 - dropout.probability)) {}
  DropoutMask(const Dropout& dropout, int64_t token, int64_t head) : DropoutMask(dropout, token) {
    key_ = child_key(key_, head);
  }

  // Drops or rescales the elements from index `first` on.
  HWY_INLINE Vector operator()(Vector values, int64_t first) const {
    if (threshold_ == 0) return values;
    const Words bits = random_words(key_, first);
    const auto dropped = hn::Lt(hn::BitCast(integers, hn::ShiftRight<8>(bits)), hn::Set(integers, threshold_));
    return hn::IfThenZeroElse(hn::RebindMask(floats, dropped), values * splat(scale_));
  }

 private:
  uint64_t key_;
  int32_t threshold_;
  float scale_;
};

struct KeepAll {
  HWY_INLINE Vector operator()(Vector values, int64_t /*first*/) const { return values; }
};

inline void dropout_add(Workers& workers, const Tensor& out, const Tensor& in, const Tensor& residual,
                        const Dropout& dropout) {
  with_type(in.type, [&]<class Element>(Element) {
    workers.for_rows(in, [&](int64_t token) {
      const DropoutMask mask(dropout, token);
      const Element* x = in.row<Element>(token);
      const Element* added = residual ? residual.row<Element>(token) : nullptr;
      Element* y = out.row<Element>(token);
      const Vector scale = splat(dropout.scale);
      for_vectors(in.columns, [=](int64_t i, int64_t n) {
        const Vector kept = mask(load(x + i, n) * scale, i);
        store(added != nullptr ? kept + load(added + i, n) : kept, y + i, n);
      });
    });
  });
}

}  // namespace shardwise::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
