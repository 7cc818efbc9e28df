// Flash attention's forward pass: a block owns queries, and keeps a running softmax over the keys.
#include "runtime/cuda/kernels/flash/flash.cuh"

namespace shardwise::cuda {
namespace {

constexpr Tiling forward_tiling(int size) {
  if (size == 64) return {.owned = 32, .streamed = 64, .slice = 32, .held = 64};
  if (size == 96) return {.owned = 32, .streamed = 32, .slice = 32, .held = 80};
  if (size == 128) return {.owned = 32, .streamed = 32, .slice = 16, .held = 80};
  return {.owned = 16, .streamed = 16, .slice = 16, .held = 144};
}

template <class Element>
struct ForwardTensors {
  Matrix<Element> out, qkv;
  Matrix<float> logsumexp;
};

template <class Element, int size>
struct ForwardMemory {
  static constexpr Tiling tiling = forward_tiling(size);
  using Keys = KeyStream<Element, size, tiling>;
  using Queries = LeftFactor<Element, tiling.owned, size, tiling.held>;

  typename Keys::Stage stages[2];
  typename Queries::Overflow q;
  uint64_t noise_keys[tile_warps * tiling.owned];
};

// The softmax of a warp's queries over the keys so far, and its weighted sum of their values.
template <int queries, int size>
struct RunningSoftmax {
  static constexpr int bands = queries / 8;

  // The maxima start finite, since a window may hide all of a query's first keys.
  __device__ RunningSoftmax() {
    each<bands>([&](int band) { maxima[band] = -1e30F; });
  }

  // Turns scores into weights, relative to each query's maximum. As in FlashAttention-4, the maxima move, and the sums
  // with them, only when a weight would pass 2^8. That is rare after the first keys.
  template <int keys>
  __device__ __forceinline__ void weigh(Fragments<queries, keys>& scores, float scale) {
    float largest[bands];
    each<bands>([&](int band) { largest[band] = -INFINITY; });
    scores.for_each([&](float score, int band, int /*key*/) { largest[band] = fmaxf(largest[band], score); });
    bool too_large = false;
    each<bands>([&](int band) { too_large |= fmaf(largest[band], scale, -maxima[band]) > 8; });
    if (__ballot_sync(whole_warp, too_large) != 0) {
      float shrink[bands];
      each<bands>([&](int band) {
        const float maximum = fmaxf(maxima[band], across_lanes<4>(largest[band], Larger{}) * scale);
        shrink[band] = exp2f(maxima[band] - maximum);
        maxima[band] = maximum;
        totals[band] *= shrink[band];
      });
      sums.for_each([&](float& sum, int band, int /*column*/) { sum *= shrink[band]; });
    }
    scores.for_each([&](float& score, int band, int /*key*/) {
      score = exp2f(fmaf(score, scale, -maxima[band]));
      totals[band] += score;
    });
  }

  Fragments<queries, size> sums;
  float maxima[bands];
  float totals[bands] = {};  // this lane's share
};

template <class Element, int size>
__global__ void __launch_bounds__(tile_threads, 1)
    flash_forward_kernel(const __grid_constant__ Problem p, const __grid_constant__ ForwardTensors<Element> t) {
  using Memory = ForwardMemory<Element, size>;
  constexpr Tiling tiling = Memory::tiling;
  constexpr int bands = tiling.owned / 8;
  if (!has_tensor_cores<Element>) __trap();
  const BlockWork work(p, tiling, /*last_tile_first=*/true);
  if (work.first >= work.mask.length) return;
  auto& memory = shared_memory<Memory>();
  typename Memory::Keys keys(memory.stages, p, work, t.qkv);

  const int query = work.first + warp() * tiling.owned;
  const typename Memory::Queries q(memory.q, work.window(t.qkv, query, work.head));
  uint64_t* noise_keys = &memory.noise_keys[warp() * tiling.owned];
  if (p.noise && lane() < tiling.owned) {
    const bool exists = query + lane() < work.mask.length;
    noise_keys[lane()] = exists ? p.noise.key(work.row_start + query + lane(), work.head) : 0;
  }

  RunningSoftmax<tiling.owned, size> softmax;
  keys.run([&](const auto& stage, int first, int key) {
    if (work.mask.hides_all(query, tiling.owned, key, tiling.slice)) return;
    Fragments<tiling.owned, tiling.slice> scores;
    scores.add_product(q, stage.k, first);
    apply_mask(scores, work.mask, query, key);
    softmax.weigh(scores, p.scale * log2_e);
    if (p.noise) {
      scores.for_each([&](float& weight, int band, int column) {
        weight = p.noise.apply(weight, noise_keys[lane_row(band)], key + lane_column() + column);
      });
    }
    softmax.sums.add_product(scores, stage.v, first);
  });

  float shares[bands];
  each<bands>([&](int band) {
    const float total = across_lanes<4>(softmax.totals[band]);
    if (const int own = query + lane_row(band); lane() % 4 == 0 && own < work.mask.length)
      t.logsumexp(work.row_start + own, work.head) = (softmax.maxima[band] + log2f(total)) * (1 / log2_e);
    shares[band] = __fdividef(1, total);
  });
  softmax.sums.for_each([&](float& sum, int band, int /*column*/) { sum *= shares[band]; });
  softmax.sums.store(work.window(t.out, query, work.head));
}

}  // namespace

int kernel_architecture() {
  cudaFuncAttributes attributes{};
  void (*const kernel)(Problem, ForwardTensors<Fp16>) = flash_forward_kernel<Fp16, 64>;
  check(cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(kernel)), "loading the kernels");
  return attributes.ptxVersion;
}

void flash_forward(const Queue& queue, const Tensor& out, const Tensor& logsumexp, const Tensor& qkv,
                   const Attention& attention) {
  FlashLaunch flash(queue, qkv, attention);
  with_kernel_size(qkv.type, attention.head_size(qkv), [&]<class Element, int size>(Element, KernelSize<size>) {
    flash.start("flash attention", flash_forward_kernel<Element, size>, forward_tiling(size),
                sizeof(ForwardMemory<Element, size>), attention.heads, ForwardTensors<Element>{out, qkv, logsumexp});
  });
}

}  // namespace shardwise::cuda
