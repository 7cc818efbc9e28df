// Layer normalisation. A token's row is read several times, all but the first from the cache.
// An RMS norm is the same with a mean and a bias of 0.
#include "runtime/cuda/kernels/column_sums.cuh"

namespace shardwise::cuda {
namespace {

// A warp for each token.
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

// The gradients of the weight and of the bias, where they take a pass of their own.
template <class Element>
struct WeightTerms {
  __device__ void operator()(int64_t token, int64_t column, Pack (&results)[2]) const {
    results[1] = out_gradient.load(token, column);
    results[0] = normal.load(token, column);
    each([&](int i) { results[0][i] *= results[1][i]; });
  }

  Matrix<Element> out_gradient;
  Normalised<Element> normal;
};

// The sums down the columns that the backward kernel can take on its way.
enum NormSum : uint8_t { for_weight, for_bias, of_in_gradient, of_residual, norm_sum_count };
static_assert(norm_sum_count <= most_partial_sums);

constexpr int most_norm_threads = 512;

// Shared memory begins with two sums for each warp, and twice so, since one barrier a token leaves no time to reuse
// them.
struct alignas(16) TokenSlots {
  float sums[2][most_norm_threads / warp_size][2];
};

// Behind that, each thread keeps the running sums of its own columns.
struct RunningSums {
  __device__ float4* place(int sum, int round, int half, unsigned y) const {
    auto* words = reinterpret_cast<float4*>(&shared_memory<TokenSlots>() + 1);
    return &words[(((y * count + slots[sum]) * rounds + round) * 2 + half) * blockDim.x + threadIdx.x];
  }
  __device__ Pack load(int sum, int round, unsigned y) const {
    const float4 low = *place(sum, round, 0, y);
    const float4 high = *place(sum, round, 1, y);
    return {{low.x, low.y, low.z, low.w, high.x, high.y, high.z, high.w}};
  }
  __device__ void store(int sum, int round, const Pack& x) const {
    *place(sum, round, 0, threadIdx.y) = {x[0], x[1], x[2], x[3]};
    *place(sum, round, 1, threadIdx.y) = {x[4], x[5], x[6], x[7]};
  }
  __device__ void add(int sum, int round, Pack term) const {
    if (slots[sum] >= 0) store(sum, round, term += load(sum, round, threadIdx.y));
  }

  // visit(round, column) for this thread's packs of a row.
  template <class Visit>
  __device__ void for_rounds(const Visit& visit) const {
    int round = 0;
    for_packs(partials.columns, static_cast<int>(blockDim.x), [&](int64_t column) { visit(round++, column); });
  }
  __device__ void clear() const {
    for (int sum = 0; sum < norm_sum_count; ++sum) {
      if (slots[sum] >= 0) for_rounds([&](int round, int64_t /*column*/) { store(sum, round, {}); });
    }
  }
  // Adds up the threads that have had the same columns, and writes the block's rows of `partials`.
  __device__ void write() const {
    if (count == 0) return;
    __syncthreads();
    for (int sum = 0; sum < norm_sum_count && threadIdx.y == 0; ++sum) {
      if (slots[sum] < 0) continue;
      for_rounds([&](int round, int64_t column) {
        Pack total{};
        for (unsigned y = 0; y < blockDim.y; ++y) total += load(sum, round, y);
        partials.store(slots[sum] * gridDim.x + blockIdx.x, column, total);
      });
    }
  }

  int slots[norm_sum_count];  // each sum's number among the wanted ones, or -1
  int count;
  int rounds;  // packs of a row for each thread
  Matrix<float> partials;
};

// Every thread gets the two sums over the threads along x, which share a token.
__device__ void sum_across_token(float (&sums)[2], bool wants_first, int turn) {
  if (wants_first) sums[0] = across_lanes(sums[0]);
  sums[1] = across_lanes(sums[1]);
  const unsigned warps = blockDim.x / warp_size;
  if (warps == 1) return;
  auto* slots = &shared_memory<TokenSlots>().sums[turn][threadIdx.y * warps];
  if (threadIdx.x % warp_size == 0) each<2>([&](int i) { slots[threadIdx.x / warp_size][i] = sums[i]; });
  __syncthreads();
  sums[0] = sums[1] = 0;
  for (unsigned warp = 0; warp < warps; ++warp) each<2>([&](int i) { sums[i] += slots[warp][i]; });
}

template <class Element>
struct NormTensors {
  Matrix<Element> in_gradient, out_gradient, weight, residual;
  Normalised<Element> normal;
  bool centred;
  float offset;
};

// With g = dy * weight: dx = (g - mean(g) - normal * mean(g * normal)) / deviation. A block takes a `run` of tokens,
// and each thread the same columns of all of them.
template <class Element>
__global__ void __launch_bounds__(most_norm_threads, 2)
    norm_backward_kernel(const __grid_constant__ NormTensors<Element> t, const __grid_constant__ RunningSums running,
                         int64_t run) {
  const auto weighted = [&](Pack g, int64_t column) {
    const Pack w = t.weight.load(0, column);
    each([&](int i) { g[i] *= w[i] + t.offset; });
    return g;
  };
  const auto width = static_cast<float>(t.weight.columns);
  const int64_t end = std::min(t.in_gradient.rows, (blockIdx.x + 1) * run);
  running.clear();
  int turn = 0;
  for (int64_t first = blockIdx.x * run; first < end; first += blockDim.y, turn ^= 1) {
    const int64_t token = first + threadIdx.y;
    float sums[2] = {};
    if (token < end) {
      running.for_rounds([&](int /*round*/, int64_t column) {
        const Pack g = weighted(t.out_gradient.load(token, column), column);
        const Pack x = t.normal.load(token, column);
        each([&](int i) {
          sums[0] += g[i];
          sums[1] = fmaf(g[i], x[i], sums[1]);
        });
      });
    }
    sum_across_token(sums, t.centred, turn);
    if (token >= end) continue;
    const float mean = t.centred ? sums[0] / width : 0;
    const float mean_product = sums[1] / width;
    const float scale = t.normal.statistics(token, 1);
    running.for_rounds([&](int round, int64_t column) {
      const Pack residual = t.residual ? t.residual.load(token, column) : Pack{};
      const Pack dy = t.out_gradient.load(token, column);
      Pack x = t.normal.load(token, column);
      Pack dx = weighted(dy, column);
      each([&](int i) {
        dx[i] = fmaf(-x[i], mean_product, dx[i] - mean) * scale + residual[i];
        x[i] *= dy[i];
      });
      t.in_gradient.store(token, column, dx);
      running.add(for_weight, round, x);
      running.add(for_bias, round, dy);
      running.add(of_in_gradient, round, dx);
      running.add(of_residual, round, residual);
    });
  }
  running.write();
}

// False if the running sums of so wide a row do not fit the shared memory. Nothing has been launched then.
bool try_norm_backward(const Queue& queue, const NormGradients& t, const std::array<Tensor, norm_sum_count>& sums) {
  const int64_t packs = divide_up(t.in.columns, pack_size);
  RunningSums running{.rounds = static_cast<int>(divide_up(packs, most_norm_threads))};
  for (int sum = 0; sum < norm_sum_count; ++sum) running.slots[sum] = sums[sum] ? running.count++ : -1;
  const unsigned across = block_count(round_up(divide_up(packs, running.rounds), warp_size));
  const unsigned down = std::max(1U, block_size / across);
  const size_t shared_bytes = sizeof(TokenSlots) + sizeof(Pack) * running.count * running.rounds * across * down;
  if (shared_bytes > static_cast<size_t>(queue.most_shared_bytes)) return false;

  const int64_t stride = packs * pack_size;
  const int64_t run = running.count == 0 ? down
                                         : run_length(queue, t.in.rows, std::max(16, 8 * running.count),
                                                      running.count * stride * size_of(DType::fp32));
  const int64_t runs = divide_up(t.in.rows, run);
  const Tensor partials{queue.scratch.data, DType::fp32, running.count * runs, t.in.columns, stride};
  running.partials = partials;
  with_type(t.in.type, [&]<class Element>(Element) {
    launch(queue, "layer norm backward", norm_backward_kernel<Element>,
           {block_count(runs), {across, down}, shared_bytes},
           {t.in_gradient,
            t.out_gradient,
            t.weight,
            t.residual_gradient,
            {t.in, t.statistics},
            t.gradients.centred,
            t.gradients.offset},
           running, run);
  });
  std::array<PartialSums, norm_sum_count> all;
  for (int sum = 0; sum < norm_sum_count; ++sum) {
    if (sums[sum]) all[sum] = {sums[sum].row<float>(), partials.row_range(running.slots[sum] * runs, runs)};
  }
  add_partial_sums(queue, all);
  return true;
}

}  // namespace

void layer_norm(const Queue& queue, const Tensor& out, const Tensor& statistics, const Tensor& in, const Norm& norm,
                float epsilon) {
  with_type(in.type, [&]<class Element>(Element) {
    launch(queue, "layer norm", layer_norm_kernel<Element>, warp_grid(in.rows), out, statistics, in, norm.weight,
           norm.bias, norm.centred, norm.offset, epsilon);
  });
}

void layer_norm_backward(const Queue& queue, const NormGradients& t) {
  const Norm& gradients = t.gradients;
  const NormColumnSums& sums = t.column_sums;
  if (t.in.elements() == 0) return;
  if (t.in_gradient &&
      try_norm_backward(queue, t, {gradients.weight, gradients.bias, sums.of_in_gradient, sums.of_residual_gradient}))
    return;

  if (gradients.weight || gradients.bias) {
    with_type(t.in.type, [&]<class Element>(Element) {
      add_down_columns<2>(queue, "layer norm's weight gradients",
                          {gradients.weight.row<float>(), gradients.bias.row<float>()}, t.in,
                          WeightTerms<Element>{t.out_gradient, {t.in, t.statistics}});
    });
  }
  if (sums.of_residual_gradient) add_column_sums(queue, sums.of_residual_gradient, t.residual_gradient);
  if (t.in_gradient) try_norm_backward(queue, t, {});
  if (sums.of_in_gradient) add_column_sums(queue, sums.of_in_gradient, t.in_gradient);
}

}  // namespace shardwise::cuda
