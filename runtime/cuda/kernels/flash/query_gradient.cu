// The first kernel of flash attention's backward pass: a block owns queries, and sums dQ over the keys.
#include "runtime/cuda/kernels/flash/backward.cuh"

namespace shardwise::cuda {
namespace {

// At heads of 256, a T4's 64 KiB of shared memory leave more to the registers, and so fewer for the sums. Two blocks
// then share the columns of dQ, and each forms all the scores.
constexpr Tiling query_tiling(int size, int parts) {
  if (size == 64) return {.owned = 32, .streamed = 64, .slice = 16, .held = 64};
  if (size <= 128) return {.owned = 32, .streamed = 32, .slice = 32, .held = size, .paired = true};
  return {.owned = 16, .streamed = 16, .slice = 16, .held = parts == 1 ? 80 : 144};
}

// The queries whose dQ a warp sums. A pair shares them out.
constexpr int warp_queries(const Tiling& tiling) { return tiling.block_tokens() / tile_warps; }

// Forms S and dO V' for a warp's queries, from both left factors.
template <class Element, int size, Tiling tiling>
class OwnScores {
 public:
  using Factor = LeftFactor<Element, tiling.owned, size, tiling.held>;
  using Scores = Fragments<tiling.owned, tiling.slice>;
  struct Memory {
    typename Factor::Overflow q, out_gradient;
  };

  __device__ __forceinline__ OwnScores(Memory& memory, const BlockWork& work, const BackwardTensors<Element>& t,
                                       int query)
      : q_(memory.q, work.window(t.qkv, query, work.head)),
        out_gradient_(memory.out_gradient, work.window(t.out_gradient, query, work.head)) {}

  // False if the mask hides the whole slice.
  template <class Stage>
  __device__ __forceinline__ bool form(Scores& scores, Scores& gradients, const Mask& mask, int query,
                                       const Stage& stage, int first, int key) const {
    if (mask.hides_all(query, tiling.owned, key, tiling.slice)) return false;
    scores.add_product(q_, stage.k, first);
    gradients.add_product(out_gradient_, stage.v, first);
    return true;
  }

 private:
  Factor q_, out_gradient_;
};

// The version for a pair of warps. Each warp computes one of the two products for all 32 queries, and passes half of it
// to its partner.
template <class Element, int size, Tiling tiling>
class PairedScores {
 public:
  static_assert(tiling.slice == tiling.streamed, "the barrier of each stage also frees the mailboxes");
  using Factor = LeftFactor<Element, tiling.owned, size, tiling.held>;
  using Scores = Fragments<16, tiling.slice>;
  struct Memory {
    typename Factor::Overflow factor;
    Mailbox<tiling.slice> mailboxes[tile_warps];
  };

  // A warp's own queries are the first rows of its factor.
  __device__ __forceinline__ PairedScores(Memory& memory, const BlockWork& work, const BackwardTensors<Element>& t,
                                          int query)
      : memory_(memory),
        factor_(
            memory.factor,
            forms_scores() ? work.window(t.qkv, query, work.head) : work.window(t.out_gradient, query - 16, work.head),
            /*swapped=*/!forms_scores()) {}

  template <class Stage>
  __device__ __forceinline__ bool form(Scores& scores, Scores& gradients, const Mask& mask, int query,
                                       const Stage& stage, int first, int key) const {
    const bool seen = !mask.hides_all(forms_scores() ? query : query - 16, tiling.owned, key, tiling.slice);
    Fragments<tiling.owned, tiling.slice> formed;
    if (seen) {
      formed.add_product(factor_, forms_scores() ? stage.k : stage.v, first);
      memory_.mailboxes[warp()].send(formed.values[1]);
    }
    __syncthreads();
    if (!seen) return false;
    memory_.mailboxes[warp() ^ 1].receive(formed.values[1]);
    each<tiling.slice / 2>([&](int i) {
      const float own = formed.values[0][i / 4][i % 4];
      const float received = formed.values[1][i / 4][i % 4];
      scores.values[0][i / 4][i % 4] = forms_scores() ? own : received;
      gradients.values[0][i / 4][i % 4] = forms_scores() ? received : own;
    });
    return true;
  }

 private:
  Memory& memory_;
  Factor factor_;
};

// The terms of this lane's queries, one in each band.
template <int bands, int size>
struct LaneTerms {
  // It leaves them for the key kernel too.
  template <class Element>
  __device__ __forceinline__ LaneTerms(const Problem& p, const BlockWork& work, const BackwardTensors<Element>& t,
                                       int query) {
    const Window<Element> out = work.window(t.out, query, work.head);
    const Window<Element> out_gradient = work.window(t.out_gradient, query, work.head);
    float products[bands] = {};
    each<size / 8>([&](int square) {
      each<bands>([&](int band) {
        float factors[4];
        unpair<Element>(out_gradient.load_pair(band, square), factors[0], factors[1]);
        unpair<Element>(out.load_pair(band, square), factors[2], factors[3]);
        products[band] = fmaf(factors[0], factors[2], fmaf(factors[1], factors[3], products[band]));
      });
    });
    each<bands>([&](int band) {
      const float product = across_lanes<4>(products[band]);
      if (query + lane_row(band) >= work.mask.length) return;
      const int token = work.row_start + query + lane_row(band);
      all[band] = {t.logsumexp(token, work.head) * log2_e, product * p.scale, p.noise.key(token, work.head)};
      if (lane() % 4 == 0 && work.part == 0) t.terms_of(token, work.head) = all[band];
    });
  }

  __device__ float row_logsumexp(int band, int /*column*/) const { return all[band].row_logsumexp; }
  __device__ float row_term(int band, int /*column*/) const { return all[band].row_term; }
  __device__ uint64_t noise_key(int band, int /*column*/) const { return all[band].noise_key; }

  QueryTerms all[bands] = {};
};

template <class Element, int size, int parts>
struct QueryMemory {
  static constexpr Tiling tiling = query_tiling(size, parts);
  using Keys = KeyStream<Element, size, tiling>;
  using Former =
      std::conditional_t<tiling.paired, PairedScores<Element, size, tiling>, OwnScores<Element, size, tiling>>;

  typename Keys::Stage stages[2];
  typename Former::Memory former;
};

template <class Element, int size, int parts>
__global__ void __launch_bounds__(tile_threads, 1)
    flash_query_gradient_kernel(const __grid_constant__ Problem p, const __grid_constant__ BackwardTensors<Element> t) {
  using Memory = QueryMemory<Element, size, parts>;
  constexpr Tiling tiling = Memory::tiling;
  constexpr int queries = warp_queries(tiling);
  // A kernel that is never launched on an architecture compiles to a trap for it.
  if (!has_tensor_cores<Element> || (is_turing && sizeof(Memory) > 64 << 10)) __trap();
  const BlockWork work(p, tiling, /*last_tile_first=*/true);
  if (work.first >= work.mask.length) return;
  auto& memory = shared_memory<Memory>();
  typename Memory::Keys keys(memory.stages, p, work, t.qkv);

  const int query = work.first + warp() * queries;
  const typename Memory::Former former(memory.former, work, t, query);
  const LaneTerms<queries / 8, size> terms(p, work, t, query);
  const int first_column = parts > 1 ? work.part * (size / parts) : 0;
  Fragments<queries, size / parts> sums;
  keys.run([&](const auto& stage, int first, int key) {
    Fragments<queries, tiling.slice> scores;
    Fragments<queries, tiling.slice> gradients;
    if (!former.form(scores, gradients, work.mask, query, stage, first, key)) return;
    apply_mask(scores, work.mask, query, key);
    differentiate(p, scores, gradients, terms, [&](int /*band*/, int column) { return key + lane_column() + column; });
    sums.add_product(gradients, stage.k, first, first_column);
  });
  sums.store(work.window(t.qkv_gradient, query, work.head).from(0, first_column));
  t.warp_sums.store(sums, work, query, work.head * p.head_size + first_column, p.head_size - first_column);
}

template <class Element, int size, int parts>
void launch_query_gradient(FlashLaunch& flash, const FlashGradients& tensors, int64_t heads) {
  using Memory = QueryMemory<Element, size, parts>;
  with_column_sums(flash, tensors, warp_queries(Memory::tiling), 0, tensors.out.columns, [&](const WarpSums& sums) {
    flash.start("flash attention's query gradient", flash_query_gradient_kernel<Element, size, parts>, Memory::tiling,
                sizeof(Memory), heads, BackwardTensors<Element>(tensors, sums), parts);
  });
}

}  // namespace

void flash_query_gradient(const Queue& queue, const FlashGradients& tensors, const Attention& attention) {
  const Tensor& qkv = tensors.qkv;
  FlashLaunch flash(queue, qkv, attention);
  with_kernel_size(qkv.type, attention.head_size(qkv), [&]<class Element, int size>(Element, KernelSize<size>) {
    if constexpr (size == 256 && std::is_same_v<Element, Fp16>) {
      if (queue.architecture < 80) return launch_query_gradient<Element, size, 2>(flash, tensors, attention.heads);
    }
    launch_query_gradient<Element, size, 1>(flash, tensors, attention.heads);
  });
}

}  // namespace shardwise::cuda
