// Layer normalisation, a warp for each token. A row is read several times, all but the first from the cache.
// An RMS norm is the same with a mean and a bias of 0.
#include "runtime/cuda/kernels/column_sums.cuh"

namespace shardwise::cuda {
namespace {

template <class Element>
__global__ void layer_norm_kernel(Matrix<Element> out, Matrix<float> statistics, Matrix<Element> in,
                                  Matrix<Element> weight, Matrix<Element> bias, bool centred, float offset,
                                  float epsilon) {
  const int64_t token = warp_row();
  if (token >= in.rows) return;
  const auto width = static_cast<float>(in.columns);
  float sum = 0;
  for_packs(centred ? in.columns : 0, warp_size, [&](int64_t column) {
    const Pack x = in.load(token, column);
    each([&](int i) { sum += x[i]; });
  });
  const float mean = across_lanes(sum) / width;
  float squares = 0;
  for_packs(in.columns, warp_size, [&](int64_t column) {
    const Pack x = in.load(token, column, /*padding=*/mean);
    each([&](int i) { squares = fmaf(x[i] - mean, x[i] - mean, squares); });
  });
  const float scale = 1 / sqrtf(across_lanes(squares) / width + epsilon);
  for_packs(in.columns, warp_size, [&](int64_t column) {
    const Pack x = in.load(token, column);
    const Pack w = weight.load(0, column);
    Pack y = bias ? bias.load(0, column) : Pack{};
    each([&](int i) { y[i] = fmaf((x[i] - mean) * scale, w[i] + offset, y[i]); });
    out.store(token, column, y);
  });
  if (threadIdx.x < 2) statistics(token, threadIdx.x) = threadIdx.x == 0 ? mean : scale;
}

// The input, normalised again from its statistics.
template <class Element>
struct Normalised {
  __device__ Pack load(int64_t token, int64_t column) const {
    const float mean = statistics(token, 0);
    const float scale = statistics(token, 1);
    Pack x = in.load(token, column);
    each([&](int i) { x[i] = (x[i] - mean) * scale; });
    return x;
  }

  Matrix<Element> in;
  Matrix<float> statistics;
};

template <class Element>
struct WeightTerms {
  __device__ void operator()(int64_t token, int64_t column, Pack (&sums)[2]) const {
    const Pack dy = out_gradient.load(token, column);
    const Pack x = normal.load(token, column);
    each([&](int i) { sums[0][i] = fmaf(dy[i], x[i], sums[0][i]); });
    sums[1] += dy;
  }

  Matrix<Element> out_gradient;
  Normalised<Element> normal;
};

// With g = dy * weight: dx = (g - mean(g) - normal * mean(g * normal)) / deviation.
template <class Element>
__global__ void input_gradient_kernel(Matrix<Element> in_gradient, Matrix<Element> out_gradient,
                                      Normalised<Element> normal, Matrix<Element> weight, Matrix<Element> residual,
                                      bool centred_input, float offset) {
  const int64_t token = warp_row();
  if (token >= in_gradient.rows) return;
  const auto weighted = [&](int64_t column) {
    const Pack w = weight.load(0, column);
    Pack g = out_gradient.load(token, column);
    each([&](int i) { g[i] *= w[i] + offset; });
    return g;
  };
  float sum = 0;
  float products = 0;
  for_packs(weight.columns, warp_size, [&](int64_t column) {
    const Pack g = weighted(column);
    const Pack x = normal.load(token, column);
    each([&](int i) {
      sum += g[i];
      products = fmaf(g[i], x[i], products);
    });
  });
  const float mean = centred_input ? across_lanes(sum) / static_cast<float>(weight.columns) : 0;
  const float mean_product = across_lanes(products) / static_cast<float>(weight.columns);
  const float scale = normal.statistics(token, 1);
  for_packs(weight.columns, warp_size, [&](int64_t column) {
    const Pack x = normal.load(token, column);
    Pack dx = weighted(column);
    each([&](int i) { dx[i] = fmaf(-x[i], mean_product, dx[i] - mean) * scale; });
    if (residual) dx += residual.load(token, column);
    in_gradient.store(token, column, dx);
  });
}

}  // namespace

void layer_norm(const Queue& queue, const Tensor& out, const Tensor& statistics, const Tensor& in, const Norm& norm,
                float epsilon) {
  with_type(in.type, [&]<class Element>(Element) {
    launch(queue, "layer norm", layer_norm_kernel<Element>, warp_grid(in.rows), out, statistics, in, norm.weight,
           norm.bias, norm.subtracts_mean(), norm.offset, epsilon);
  });
}

void layer_norm_weight_gradients(const Queue& queue, const Norm& gradients, const Tensor& out_gradient,
                                 const Tensor& in, const Tensor& statistics) {
  with_type(in.type, [&]<class Element>(Element) {
    add_down_columns<2>(queue, "layer norm's weight gradients",
                        {{gradients.weight.row<float>(), gradients.bias.row<float>()}}, in,
                        WeightTerms<Element>{out_gradient, {in, statistics}});
  });
}

void layer_norm_input_gradient(const Queue& queue, const Tensor& in_gradient, const Tensor& out_gradient,
                               const Tensor& in, const Tensor& statistics, const Tensor& weight,
                               const Tensor& residual_gradient, const Norm& kind) {
  with_type(in.type, [&]<class Element>(Element) {
    launch(queue, "layer norm backward", input_gradient_kernel<Element>, warp_grid(in.rows), in_gradient, out_gradient,
           {in, statistics}, weight, residual_gradient, kind.subtracts_mean(), kind.offset);
  });
}

}  // namespace shardwise::cuda
