// Chooses each token's experts, sorts the choices by expert, and adds the experts' results up again.
#include "runtime/cuda/kernels/packs.cuh"
#include "runtime/numerics/routing.h"

namespace shardwise::cuda {
namespace {

struct DeviceRoutes {
  DeviceRoutes(const Routes& routes)  // converts, like Matrix
      : probabilities(routes.probabilities),
        choices(routes.choices),
        shares(routes.shares),
        normalized(routes.normalized) {}

  Matrix<float> probabilities;
  Matrix<int32_t> choices;
  Matrix<float> shares;
  bool normalized;
};

struct LargerKey {
  __device__ uint64_t operator()(uint64_t left, uint64_t right) const { return left > right ? left : right; }
};

// A warp takes a token, and each lane the same experts throughout.
template <class Element>
__global__ void route_kernel(DeviceRoutes routes, Matrix<Element> logits) {
  const int64_t token = warp_row();
  if (token >= logits.rows) return;
  const auto for_experts = [&](auto body) {
    for (int expert = static_cast<int>(threadIdx.x); expert < logits.columns; expert += warp_size) body(expert);
  };
  float top = -INFINITY;
  for_experts([&](int e) { top = fmaxf(top, widened(logits(token, e))); });
  top = across_lanes(top, Larger{});
  float sum = 0;
  for_experts([&](int e) { sum += expf(widened(logits(token, e)) - top); });
  sum = across_lanes(sum);
  for_experts([&](int e) { routes.probabilities(token, e) = expf(widened(logits(token, e)) - top) / sum; });

  uint64_t previous = UINT64_MAX;
  float total = 0;
  for (int j = 0; j < routes.choices.columns; ++j) {
    uint64_t best = 0;
    for_experts([&](int e) {
      const uint64_t key = route_key(routes.probabilities(token, e), e);
      if (key < previous && key > best) best = key;
    });
    previous = across_lanes(best, LargerKey{});
    total += probability_in(previous);
    if (threadIdx.x != 0) continue;
    routes.choices(token, j) = expert_in(previous);
    routes.shares(token, j) = probability_in(previous);
  }
  for (int j = 0; threadIdx.x == 0 && routes.normalized && j < routes.choices.columns; ++j)
    routes.shares(token, j) /= total;
}

template <class Element>
__global__ void route_backward_kernel(Matrix<Element> logit_gradient, Matrix<float> share_gradient, DeviceRoutes routes,
                                      Matrix<float> totals, Matrix<int32_t> positions, float weight) {
  const int64_t token = warp_row();
  if (token >= logit_gradient.rows) return;
  const float* probabilities = &routes.probabilities(token);
  const ChosenGradients chosen(probabilities, &routes.choices(token), &share_gradient(token), routes.choices.columns,
                               routes.normalized);
  const auto balancing = [&](int64_t e) { return totals ? weight * totals(token - positions(token), e) : 0; };
  float mean = 0;
  for (int64_t e = threadIdx.x; e < logit_gradient.columns; e += warp_size) mean += probabilities[e] * balancing(e);
  mean = across_lanes(mean) + chosen.mean;
  for (int64_t e = threadIdx.x; e < logit_gradient.columns; e += warp_size)
    assign(logit_gradient(token, e), probabilities[e] * (chosen.of(e) + balancing(e) - mean));
}

using TallySlots = float[3][warp_size];

// A block takes a row, and each thread some of the experts.
__global__ void tally_kernel(Matrix<float> figures, Matrix<float> totals, DeviceRoutes routes, const int32_t* offsets,
                             bool is_first_layer, float layers) {
  const int64_t first = offsets[blockIdx.x];
  const int64_t tokens = offsets[blockIdx.x + 1] - first;
  if (tokens == 0) return;
  const int64_t experts = routes.probabilities.columns;
  const int64_t choices = tokens * routes.choices.columns;
  const int32_t* chosen = &routes.choices(first);
  float peak = 0;
  float entropy = 0;
  float loss = 0;
  for (int64_t e = threadIdx.x; e < experts; e += blockDim.x) {
    int load = 0;
    for (int64_t choice = 0; choice < choices; ++choice) load += chosen[choice] == e ? 1 : 0;
    const float share = static_cast<float>(load) / static_cast<float>(choices);
    peak = fmaxf(peak, share);
    if (load > 0) entropy -= share * logf(share);
    if (!totals) continue;
    float probability = 0;
    for (int64_t token = first; token < first + tokens; ++token) probability += routes.probabilities(token, e);
    loss += add_to_balance(totals(first, e), totals(first, experts + e), is_first_layer, static_cast<float>(load),
                           probability, static_cast<float>(experts), static_cast<float>(tokens) * layers);
  }
  TallySlots& slots = shared_memory<TallySlots>();
  peak = across_block(peak, slots[0], Larger{});
  entropy = across_block(entropy, slots[1]);
  loss = across_block(loss, slots[2]);
  if (threadIdx.x != 0) return;
  const float weight = static_cast<float>(tokens) / layers;
  figures(0, first) = weight * peak * static_cast<float>(experts);
  figures(1, first) = weight * expf(entropy) / static_cast<float>(experts);
  figures(2, first) = loss;
}

constexpr int sorting_warps = 8;
using WarpCounts = int[2][sorting_warps];

// A block takes an expert, and each of its warps a run of all choices. They count first, and then hand out the rows.
__global__ void sort_routes_kernel(int32_t* places, int32_t* tokens, float* shares, int32_t* offsets,
                                   DeviceRoutes routes) {
  const auto expert = static_cast<int32_t>(blockIdx.x);
  const int64_t count = routes.choices.rows * routes.choices.columns;
  const int64_t run = round_up(divide_up(count, sorting_warps), warp_size);
  const int64_t begin = threadIdx.y * run;
  const int64_t end = std::min(count, begin + run);
  const auto choice_at = [&](int64_t index) { return index < end ? routes.choices.data[index] : INT32_MAX; };
  int lower = 0;
  int equal = 0;
  for (int64_t index = begin + threadIdx.x; index < end; index += warp_size) {
    lower += choice_at(index) < expert ? 1 : 0;
    equal += choice_at(index) == expert ? 1 : 0;
  }
  lower = across_lanes(lower);
  equal = across_lanes(equal);
  WarpCounts& counts = shared_memory<WarpCounts>();
  if (threadIdx.x == 0) counts[0][threadIdx.y] = lower, counts[1][threadIdx.y] = equal;
  __syncthreads();
  int next = 0;
  for (unsigned other = 0; other < sorting_warps; ++other)
    next += counts[0][other] + (other < threadIdx.y ? counts[1][other] : 0);
  if (threadIdx.x == 0 && threadIdx.y == 0) {
    offsets[expert] = next;
    if (expert == 0) offsets[gridDim.x] = static_cast<int32_t>(count);
  }
  for (int64_t first = begin; first < end; first += warp_size) {
    const int64_t index = first + threadIdx.x;
    const bool is_own = choice_at(index) == expert;
    const unsigned owners = __ballot_sync(whole_warp, is_own);
    if (is_own) {
      const int place = places[index] = next + __popc(owners & ((1U << threadIdx.x) - 1));
      tokens[place] = static_cast<int32_t>(index / routes.choices.columns);
      shares[place] = routes.shares.data[index];
    }
    next += __popc(owners);
  }
}

template <class Element>
__global__ void combine_kernel(Matrix<Element> out, Matrix<Element> rows, Matrix<int32_t> places,
                               Matrix<Element> residual) {
  const Place place(out);
  if (!place.inside) return;
  Pack sum = residual ? residual.load(place) : Pack{};
  for (int64_t j = 0; j < places.columns; ++j) sum += rows.load(places(place.row, j), place.column);
  out.store(place, sum);
}

template <class Element>
__global__ void scale_rows_kernel(Matrix<Element> out, Matrix<Element> in, Matrix<float> factors) {
  const Place place(in);
  if (!place.inside) return;
  Pack x = in.load(place);
  const float factor = factors(place.row);
  each([&](int i) { x[i] *= factor; });
  out.store(place, x);
}

template <class Element>
__global__ void scale_rows_backward_kernel(Matrix<Element> in_gradient, Matrix<float> factor_gradient,
                                           Matrix<Element> out_gradient, Matrix<Element> in, Matrix<float> factors) {
  const int64_t row = warp_row();
  if (row >= in.rows) return;
  const float factor = factors(row);
  float sum = 0;
  for_packs(in.columns, warp_size, [&](int64_t column) {
    const Pack x = in.load(row, column);
    Pack gradient = out_gradient.load(row, column);
    each([&](int i) {
      sum = fmaf(gradient[i], x[i], sum);
      gradient[i] *= factor;
    });
    if (in_gradient) in_gradient.store(row, column, gradient);
  });
  sum = across_lanes(sum);
  if (threadIdx.x == 0) factor_gradient(row) = sum;
}

}  // namespace

void CudaExpertKernels::route(const Routes& routes, const Tensor& logits) {
  with_type(logits.type, [&]<class Element>(Element) {
    launch(queue_, "route", route_kernel<Element>, warp_grid(logits.rows), routes, logits);
  });
}

void CudaExpertKernels::route_backward(const Tensor& logit_gradient, const Tensor& share_gradient, const Routes& routes,
                                       const BalanceGradient& balance) {
  with_type(logit_gradient.type, [&]<class Element>(Element) {
    launch(queue_, "route backward", route_backward_kernel<Element>, warp_grid(logit_gradient.rows), logit_gradient,
           share_gradient, routes, balance.totals, balance.positions, balance.weight);
  });
}

void CudaExpertKernels::tally(const RouteTally& tally, const Routes& routes) {
  Queue queue = queue_;
  const int32_t* offsets = take_numbers(queue, tally.row_offsets);
  const int64_t threads = std::min<int64_t>(round_up(routes.probabilities.columns, warp_size), block_size);
  fill(queue, tally.figures, 0);
  launch(queue, "tally routes", tally_kernel,
         {block_count(std::ssize(tally.row_offsets) - 1), block_count(threads), sizeof(TallySlots)}, tally.figures,
         tally.totals, routes, offsets, tally.layer == 0, static_cast<float>(tally.layers));
}

void CudaExpertKernels::sort(const SortedRoutes& sorted, const Routes& routes) {
  launch(queue_, "sort routes", sort_routes_kernel,
         {block_count(sorted.offsets.rows - 1), {warp_size, sorting_warps}, sizeof(WarpCounts)},
         sorted.places.row<int32_t>(), sorted.tokens.row<int32_t>(), sorted.shares.row<float>(),
         sorted.offsets.row<int32_t>(), routes);
}

void CudaExpertKernels::combine(const Tensor& out, const Tensor& rows, const Tensor& places, const Tensor& residual) {
  with_type(out.type, [&]<class Element>(Element) {
    launch(queue_, "combine experts", combine_kernel<Element>, pack_grid(out), out, rows, places, residual);
  });
}

void CudaExpertKernels::scale_rows(const Tensor& out, const Tensor& in, const Tensor& factors) {
  with_type(in.type, [&]<class Element>(Element) {
    launch(queue_, "scale rows", scale_rows_kernel<Element>, pack_grid(in), out, in, factors);
  });
}

void CudaExpertKernels::scale_rows_backward(const Tensor& in_gradient, const Tensor& factor_gradient,
                                            const Tensor& out_gradient, const Tensor& in, const Tensor& factors) {
  with_type(in.type, [&]<class Element>(Element) {
    launch(queue_, "scale rows backward", scale_rows_backward_kernel<Element>, warp_grid(in.rows), in_gradient,
           factor_gradient, out_gradient, in, factors);
  });
}

}  // namespace shardwise::cuda
