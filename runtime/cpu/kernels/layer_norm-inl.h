// Layer normalisation: out = (in - mean) / deviation * weight + bias, over each token's columns.
// An RMS norm is the same with a mean and a bias of 0.
#if defined(SHARDWISE_KERNELS_LAYER_NORM_TOGGLE) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDWISE_KERNELS_LAYER_NORM_TOGGLE
#undef SHARDWISE_KERNELS_LAYER_NORM_TOGGLE
#else
#define SHARDWISE_KERNELS_LAYER_NORM_TOGGLE
#endif

#include "runtime/cpu/kernels/copy-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardwise::HWY_NAMESPACE {

inline void layer_norm(Workers& workers, const Tensor& out, const Tensor& statistics, const Tensor& in,
                       const Norm& norm, float epsilon) {
  const int64_t width = in.columns;
  with_type(in.type, [&]<class Element>(Element) {
    const Element* weight = norm.weight.row<Element>();
    const Element* bias = norm.bias.row<Element>();
    workers.for_rows(in, [&](int64_t token) {
      const Element* x = in.row<Element>(token);
      Element* y = out.row<Element>(token);
      Vector sum = splat(0);
      if (norm.centred) for_vectors(width, [&](int64_t i, int64_t n) { sum += load(x + i, n); });
      const float mean = lane_sum(sum) / static_cast<float>(width);
      Vector squares = splat(0);
      for_vectors(width, [&](int64_t i, int64_t n) {
        const Vector centred = first_lanes(load(x + i, n) - splat(mean), n, 0);
        squares = hn::MulAdd(centred, centred, squares);
      });
      const float scale = 1 / std::sqrt(lane_sum(squares) / static_cast<float>(width) + epsilon);
      const Vector offset = splat(norm.offset);
      for_vectors(width, [=](int64_t i, int64_t n) {
        const Vector normal = (load(x + i, n) - splat(mean)) * splat(scale);
        store(hn::MulAdd(normal, load(weight + i, n) + offset, bias != nullptr ? load(bias + i, n) : splat(0)), y + i,
              n);
      });
      statistics.row<float>(token)[0] = mean;
      statistics.row<float>(token)[1] = scale;
    });
  });
}

// One token's input, normalised again from its statistics.
template <class Element>
struct NormalisedRow {
  NormalisedRow(const Tensor& in, const Tensor& statistics, int64_t token)
      : x(in.row<Element>(token)), mean(statistics.row<float>(token)[0]), scale(statistics.row<float>(token)[1]) {}
  HWY_INLINE Vector operator()(int64_t i, int64_t n) const { return (load(x + i, n) - splat(mean)) * splat(scale); }

  const Element* x;
  float mean;
  float scale;
};

inline void layer_norm_weight_gradients(Workers& workers, const Norm& gradients, const Tensor& out_gradient,
                                        const Tensor& in, const Tensor& statistics) {
  with_type(in.type, [&]<class Element>(Element) {
    workers.for_column_bands(in, [&](int64_t first, int64_t count) {
      std::array<float, Workers::widest_band> weight{};
      std::array<float, Workers::widest_band> bias{};
      for (int64_t token = 0; token < in.rows; ++token) {
        const NormalisedRow<Element> normal(in, statistics, token);
        const Element* dy = out_gradient.row<Element>(token) + first;
        for_vectors(count, [&](int64_t i, int64_t n) {
          const Vector gradient = load(dy + i, n);
          store(hn::MulAdd(gradient, normal(first + i, n), load(&weight[i])), &weight[i]);
          store(gradient + load(&bias[i]), &bias[i]);
        });
      }
      if (gradients.weight) add_row(gradients.weight.row<float>() + first, weight.data(), count);
      if (gradients.bias) add_row(gradients.bias.row<float>() + first, bias.data(), count);
    });
  });
}

// With g = dy * weight: dx = (g - mean(g) - normal * mean(g * normal)) / deviation.
inline void layer_norm_input_gradient(Workers& workers, const Tensor& in_gradient, const Tensor& out_gradient,
                                      const Tensor& in, const Tensor& statistics, const Tensor& weights,
                                      const Tensor& residual_gradient, const Norm& kind) {
  const int64_t width = in.columns;
  with_type(in.type, [&]<class Element>(Element) {
    const Element* weight = weights.row<Element>();
    workers.for_rows(in, [&](int64_t token) {
      const NormalisedRow<Element> normal(in, statistics, token);
      const Element* dy = out_gradient.row<Element>(token);
      const Element* residual = residual_gradient ? residual_gradient.row<Element>(token) : nullptr;
      Element* dx = in_gradient.row<Element>(token);
      Vector sum = splat(0);
      Vector products = splat(0);
      const Vector offset = splat(kind.offset);
      for_vectors(width, [&](int64_t i, int64_t n) {
        const Vector g = load(dy + i, n) * (load(weight + i, n) + offset);
        sum += g;
        products = hn::MulAdd(g, normal(i, n), products);
      });
      const Vector mean = splat(kind.centred ? lane_sum(sum) / static_cast<float>(width) : 0);
      const Vector mean_product = splat(lane_sum(products) / static_cast<float>(width));
      for_vectors(width, [=](int64_t i, int64_t n) {
        const Vector centred = hn::MulSub(load(dy + i, n), load(weight + i, n) + offset, mean);
        const Vector through = hn::NegMulAdd(normal(i, n), mean_product, centred) * splat(normal.scale);
        store(residual != nullptr ? through + load(residual + i, n) : through, dx + i, n);
      });
    });
  });
}

}  // namespace shardwise::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
