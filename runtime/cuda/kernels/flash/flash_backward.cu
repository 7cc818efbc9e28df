// Flash attention's backward pass. With P the softmax, and D each query's dO . O:
//   dV = P' dO,  dS = P * (dO V' - D),  dQ = dS K,  dK = dS' Q.
// One kernel owns queries and one owns keys. Both form the scores and dO V', which makes seven matrix multiplications
// where five would do; but one kernel would have to add up dQ with atomics, and then a run would not repeat itself.
#include "runtime/cuda/flash_limits.h"
#include "runtime/cuda/kernels/flash/flash.cuh"

namespace shardwise::cuda {
namespace {

// At heads of 256, a T4's 64 KiB of shared memory leave more to the registers, and so fewer for the sums.
enum class Shared : uint8_t { ample, of_turing };

// A kernel that is never launched on an architecture compiles to a trap for it.
template <class Element, class Memory>
constexpr bool can_run = has_tensor_cores<Element> && (!is_turing || sizeof(Memory) <= 64 << 10);

constexpr Tiling query_tiling(int size, Shared shared) {
  if (size == 64) return {.owned = 32, .streamed = 64, .slice = 16, .held = 64};
  if (size <= 128) return {.owned = 16, .streamed = 32, .slice = 32, .held = size};
  if (shared == Shared::ample) return {.owned = 16, .streamed = 16, .slice = 16, .held = 80};
  return {.owned = 16, .streamed = 16, .slice = 16, .held = 144, .parts = 2};
}

constexpr Tiling key_tiling(int size, Shared shared) {
  if (size == 64) return {.owned = 32, .streamed = 32, .slice = 16, .held = 32};
  if (size == 96) return {.owned = 16, .streamed = 32, .slice = 32, .held = 96};
  if (size == 128) return {.owned = 16, .streamed = 32, .slice = 16, .held = 112};
  if (shared == Shared::ample) return {.owned = 16, .streamed = 16, .slice = 16, .held = 80, .parts = 2};
  return {.owned = 16, .streamed = 16, .slice = 16, .held = 144, .parts = 4};
}

// What backward knows of a query. The query kernel leaves it for the key kernel. A row's padding has zeros here and in
// its tiles, and so adds nothing.
struct alignas(16) QueryTerms {
  float log_sum;   // in base 2
  float row_term;  // D, times the scale
  uint64_t noise_key;
};
static_assert(sizeof(QueryTerms) == query_term_bytes);

template <class Element>
struct BackwardTensors {
  __device__ QueryTerms& terms_of(int token, int head) const { return terms[head * qkv.rows + token]; }

  Matrix<Element> qkv_gradient, out_gradient, out, qkv;
  Matrix<float> log_sums;
  QueryTerms* terms;
};

// Turns S and dO V' into P after dropout and dS. terms(band, column) and key(band, column) place an element.
// The test for dropout stands outside the loops, so that no score has a branch.
template <class Scores, class Terms, class Key>
__device__ __forceinline__ void differentiate(const Problem& p, Scores& scores, Scores& gradients, const Terms& terms,
                                              const Key& key) {
  const auto with_factor = [&](const auto& dropout_factor) {
    scores.for_each_with(gradients, [&](float& score, float& gradient, int band, int column) {
      const QueryTerms& query = terms(band, column);
      const float weight = exp2f(fmaf(score, p.scale * log2_e, -query.log_sum));
      const float factor = dropout_factor(query, key(band, column));
      score = weight * factor;
      gradient = weight * fmaf(gradient, factor * p.scale, -query.row_term);
    });
  };
  if (p.noise) {
    with_factor(
        [&](const QueryTerms& query, int at) { return p.noise.keeps(query.noise_key, at) ? p.noise.scale : 0; });
  } else {
    with_factor([](const QueryTerms& /*query*/, int /*at*/) { return 1.0F; });
  }
}

template <class Element>
__device__ float add_pair_product(float sum, uint32_t one, uint32_t other) {
  float factors[4];
  unpair<Element>(one, factors[0], factors[1]);
  unpair<Element>(other, factors[2], factors[3]);
  return fmaf(factors[0], factors[2], fmaf(factors[1], factors[3], sum));
}

template <class Element, int size, Shared shared>
struct QueryMemory {
  static constexpr Tiling tiling = query_tiling(size, shared);
  using Keys = KeyStream<Element, size, tiling>;
  using Owned = LeftFactor<Element, tiling.owned, size, tiling.held>;

  typename Keys::Stage stages[2];
  typename Owned::Overflow q, out_gradient;
};

template <class Element, int size, Shared shared>
__global__ void __launch_bounds__(tile_threads, 1)
    flash_query_gradient_kernel(const __grid_constant__ Problem p, const __grid_constant__ BackwardTensors<Element> t) {
  using Memory = QueryMemory<Element, size, shared>;
  constexpr Tiling tiling = Memory::tiling;
  constexpr int bands = tiling.owned / 8;
  if (!can_run<Element, Memory>) __trap();
  const BlockWork work(p, tiling, /*last_tile_first=*/true);
  if (work.first >= work.mask.length) return;
  auto& memory = shared_memory<Memory>();
  typename Memory::Keys keys(memory.stages, p, work, t.qkv);

  const int query = work.first + warp() * tiling.owned;
  const Window<Element> out = work.window(t.out, query, work.head);
  float row_terms[bands] = {};
  const typename Memory::Owned out_gradient(
      memory.out_gradient, work.window(t.out_gradient, query, work.head), [&](int band, int square, uint32_t pair) {
        row_terms[band] = add_pair_product<Element>(row_terms[band], pair, out.load_pair(band, square));
      });
  const typename Memory::Owned q(memory.q, work.window(t.qkv, query, work.head));
  QueryTerms terms[bands] = {};
  each<bands>([&](int band) {
    const float row_term = across_lanes<4>(row_terms[band]);
    if (query + lane_row(band) >= work.mask.length) return;
    const int token = work.row_start + query + lane_row(band);
    terms[band] = {t.log_sums(token, work.head) * log2_e, row_term * p.scale, p.noise.key(token, work.head)};
    if (lane() % 4 == 0 && work.part == 0) t.terms_of(token, work.head) = terms[band];
  });

  const int first_column = work.part * (size / tiling.parts);
  Fragments<tiling.owned, size / tiling.parts> sums;
  keys.run([&](const auto& stage, int first, int key) {
    Fragments<tiling.owned, tiling.slice> scores;
    Fragments<tiling.owned, tiling.slice> gradients;
    scores.add_product(q, stage.k, first);
    gradients.add_product(out_gradient, stage.v, first);
    apply_mask(scores, work.mask, query, key);
    differentiate(
        p, scores, gradients, [&](int band, int /*column*/) -> const QueryTerms& { return terms[band]; },
        [&](int /*band*/, int column) { return key + lane_column() + column; });
    sums.add_product(gradients, stage.k, first, first_column);
  });
  sums.store(work.window(t.qkv_gradient, query, work.head).from(0, first_column));
}

template <class Element, int size, Shared shared>
struct KeyMemory {
  static constexpr Tiling tiling = key_tiling(size, shared);
  using Owned = LeftFactor<Element, tiling.owned, size, tiling.held>;
  using QueryTile = Tile<Element, tiling.streamed, size>;
  struct Stage {
    QueryTile q, out_gradient;
    QueryTerms terms[tiling.streamed];
    int first_query;
  };

  Stage stages[2];
  typename Owned::Overflow k, v;
};

// The queries of every head that shares this key head stream past. They come from the row's end backwards, so blocks
// that start together read the same ones. The scores are formed transposed, and so are left factors as they stand.
template <class Element, int size, Shared shared>
__global__ void __launch_bounds__(tile_threads, 1)
    flash_key_gradient_kernel(const __grid_constant__ Problem p, const __grid_constant__ BackwardTensors<Element> t) {
  using Memory = KeyMemory<Element, size, shared>;
  constexpr Tiling tiling = Memory::tiling;
  if (!can_run<Element, Memory>) __trap();
  const BlockWork work(p, tiling, /*last_tile_first=*/false);
  if (work.first >= work.mask.length) return;
  auto& memory = shared_memory<Memory>();
  const int key_head = work.head;
  const int first_column = work.part * (size / tiling.parts);

  const int earliest = work.mask.first_query(work.first);
  const int queries = work.mask.end_query(work.first + tile_warps * tiling.owned) - earliest;
  const int query_tiles = (queries + tiling.streamed - 1) / tiling.streamed;
  int next_query = earliest + (query_tiles - 1) * tiling.streamed;
  int next_head = key_head * p.group;
  int heads_left = p.group;
  const auto fetch = [&](typename Memory::Stage& stage) {
    stage.q.fetch(Memory::QueryTile::share_of(work.window(t.qkv, next_query, next_head)));
    stage.out_gradient.fetch(Memory::QueryTile::share_of(work.window(t.out_gradient, next_query, next_head)));
    if (const int query = next_query + static_cast<int>(threadIdx.x); threadIdx.x < tiling.streamed)
      copy_async(&stage.terms[threadIdx.x], &t.terms_of(work.row_start + query, next_head), query < work.mask.length);
    if (threadIdx.x == 0) stage.first_query = next_query;
    ++next_head;
    if (--heads_left > 0) return;
    heads_left = p.group;
    next_head -= p.group;
    next_query -= tiling.streamed;
  };
  fetch(memory.stages[0]);

  const int key = work.first + warp() * tiling.owned;
  const typename Memory::Owned k(memory.k, work.window(t.qkv, key, p.k_head(key_head)));
  const typename Memory::Owned v(memory.v, work.window(t.qkv, key, p.v_head(key_head)));
  Fragments<tiling.owned, size / tiling.parts> k_sums;
  Fragments<tiling.owned, size / tiling.parts> v_sums;
  stream_past<tiling>(
      memory.stages, p.group * query_tiles * tiling.streamed, fetch, [&](const auto& stage, int first, int /*before*/) {
        const int query = stage.first_query + first;
        Fragments<tiling.owned, tiling.slice> scores;
        Fragments<tiling.owned, tiling.slice> gradients;
        scores.add_product(k, stage.q, first);
        gradients.add_product(v, stage.out_gradient, first);
        if (work.mask.hides_any(query, tiling.slice, key, tiling.owned)) {
          scores.for_each([&](float& score, int band, int column) {
            if (work.mask.hides(query + lane_column() + column, key + lane_row(band))) score = -INFINITY;
          });
        }
        differentiate(
            p, scores, gradients,
            [&](int /*band*/, int column) -> const QueryTerms& { return stage.terms[first + lane_column() + column]; },
            [&](int band, int /*column*/) { return key + lane_row(band); });
        v_sums.add_product(scores, stage.out_gradient, first, first_column);
        k_sums.add_product(gradients, stage.q, first, first_column);
      });

  k_sums.store(work.window(t.qkv_gradient, key, p.k_head(key_head)).from(0, first_column));
  v_sums.store(work.window(t.qkv_gradient, key, p.v_head(key_head)).from(0, first_column));
}

template <class Element, int size, Shared shared>
void launch_backward(FlashLaunch& flash, const Attention& attention, const BackwardTensors<Element>& tensors) {
  flash.start("flash attention's query gradient", flash_query_gradient_kernel<Element, size, shared>,
              query_tiling(size, shared), sizeof(QueryMemory<Element, size, shared>), attention.heads, tensors);
  flash.start("flash attention's key gradient", flash_key_gradient_kernel<Element, size, shared>,
              key_tiling(size, shared), sizeof(KeyMemory<Element, size, shared>), attention.key_heads(), tensors);
}

}  // namespace

void flash_backward(const Queue& queue, const Tensor& qkv_gradient, const Tensor& out_gradient, const Tensor& out,
                    const Tensor& log_sums, const Tensor& terms, const Tensor& qkv, const Attention& attention) {
  FlashLaunch flash(queue, qkv, attention);
  with_kernel_size(qkv.type, attention.head_size(qkv), [&]<class Element, int size>(Element, KernelSize<size>) {
    const BackwardTensors<Element> tensors{qkv_gradient, out_gradient, out, qkv, log_sums, terms.row<QueryTerms>()};
    if constexpr (size == 256 && std::is_same_v<Element, Fp16>) {
      if (queue.architecture < 80) return launch_backward<Element, size, Shared::of_turing>(flash, attention, tensors);
    }
    launch_backward<Element, size, Shared::ample>(flash, attention, tensors);
  });
}

}  // namespace shardwise::cuda
