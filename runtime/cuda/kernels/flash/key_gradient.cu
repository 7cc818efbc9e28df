// The second kernel of flash attention's backward pass: a block owns keys, and sums dK and dV over the queries of every
// head that shares its key head. The scores are formed transposed, and so are left factors as they stand.
#include "runtime/cuda/kernels/column_sums.cuh"
#include "runtime/cuda/kernels/flash/backward.cuh"

namespace shardwise::cuda {
namespace {

constexpr int key_slice = 16;

constexpr Tiling key_tiling(int size) {
  if (size == 64) return {.owned = 32, .streamed = 32, .slice = key_slice, .held = 32};
  if (size == 96) return {.owned = 32, .streamed = 32, .slice = key_slice, .held = 96, .paired = true};
  if (size == 128) return {.owned = 32, .streamed = 32, .slice = key_slice, .held = 112, .paired = true};
  return {.owned = 16, .streamed = 16, .slice = key_slice, .held = 192, .paired = true};
}

// The QueryTerms of a slice, word by word. A lane has scores for four of its queries, which lie together here.
struct alignas(16) SliceTerms {
  enum Word : uint8_t { row_logsumexp, row_term, low_key, high_key, word_count };

  __device__ uint32_t& at(int query, int word) {
    return reinterpret_cast<uint32_t*>(&words[word][query / 2 % 4])[query / 8 * 2 + query % 2];
  }

  uint4 words[word_count][4];
};
static_assert(sizeof(SliceTerms) == key_slice * sizeof(QueryTerms));

// One word of the terms of this lane's four queries.
struct LaneWords {
  __device__ LaneWords(const SliceTerms& terms, int word) : all(terms.words[word][lane() % 4]) {}

  __device__ uint32_t bits(int column) const {
    if (column < 8) return column == 0 ? all.x : all.y;
    return column == 8 ? all.z : all.w;
  }
  __device__ float operator[](int column) const { return __uint_as_float(bits(column)); }

  uint4 all;
};

__device__ inline uint64_t noise_key_in(const SliceTerms& terms, int column) {
  return LaneWords(terms, SliceTerms::low_key).bits(column) |
         uint64_t{LaneWords(terms, SliceTerms::high_key).bits(column)} << 32;
}

// The queries that see a block's keys, a tile of one head at a time. They come from the row's end backwards, so blocks
// that start together read the same ones. Where several blocks share the keys, each takes a stretch of the tiles.
template <class Element, int size, Tiling tiling>
class QueryStream {
 public:
  using QueryTile = Tile<Element, tiling.streamed, size>;
  struct Stage {
    QueryTile q, out_gradient;
    SliceTerms terms[tiling.streamed / key_slice];
  };

  // Starts the first copy.
  __device__ __forceinline__ QueryStream(Stage (&stages)[2], const Problem& p, const BlockWork& work,
                                         const BackwardTensors<Element>& t)
      : stages_(stages), p_(p), work_(work), t_(t) {
    const int earliest = work.mask.first_query(work.first);
    const int queries = work.mask.end_query(work.first + tiling.block_tokens()) - earliest;
    const int row_tiles = (queries + tiling.streamed - 1) / tiling.streamed;
    const int share = (row_tiles * p.group + p.map.parts - 1) / p.map.parts;
    const int first_tile = work.part * share;
    tiles_ = std::clamp(row_tiles * p.group - first_tile, 0, share);
    next_query_ = earliest + (row_tiles - 1 - first_tile / p.group) * tiling.streamed;
    next_head_ = first_tile % p.group;
    if (tiles_ > 0) fetch(stages[0]);
  }

  // use(stage, first query in the stage, first query in the row), for each slice.
  template <class Use>
  __device__ __forceinline__ void run(const Use& use) {
    stream_past<tiling>(stages_, tiles_ * tiling.streamed, *this,
                        [&](const Stage& stage, int first, int /*before*/) { use(stage, first, query_ + first); });
  }

  // A copy cannot rearrange the terms, so each thread carries one of their words until finish().
  __device__ __forceinline__ void fetch(Stage& stage) {
    const int head = work_.head * p_.group + next_head_;
    stage.q.fetch(QueryTile::share_of(work_.window(t_.qkv, next_query_, head)));
    stage.out_gradient.fetch(QueryTile::share_of(work_.window(t_.out_gradient, next_query_, head)));
    const auto* words = reinterpret_cast<const uint32_t*>(&t_.terms_of(work_.row_start + next_query_, head));
    word_ = carries_word() && next_query_ + carried_query() < work_.mask.length ? words[threadIdx.x] : 0;
  }
  __device__ __forceinline__ void finish(Stage& stage) {
    if (carries_word()) {
      stage.terms[carried_query() / key_slice].at(carried_query() % key_slice,
                                                  static_cast<int>(threadIdx.x % SliceTerms::word_count)) = word_;
    }
    await_copies();
    query_ = next_query_;
    if (++next_head_ < p_.group) return;
    next_head_ = 0;
    next_query_ -= tiling.streamed;
  }

 private:
  static_assert(tiling.streamed * SliceTerms::word_count <= tile_threads);
  __device__ static int carried_query() { return static_cast<int>(threadIdx.x / SliceTerms::word_count); }
  __device__ static bool carries_word() {
    return tiling.streamed * SliceTerms::word_count == tile_threads || carried_query() < tiling.streamed;
  }

  Stage (&stages_)[2];
  const Problem& p_;
  const BlockWork& work_;
  const BackwardTensors<Element>& t_;
  int tiles_, next_query_, next_head_;  // the last within the group
  int query_ = 0;                       // the first of the stage in use
  uint32_t word_ = 0;
};

// Sets the scores that the mask hides to minus infinity. Their rows are keys.
template <int keys>
__device__ __forceinline__ void apply_transposed_mask(Fragments<keys, key_slice>& scores, const Mask& mask, int query,
                                                      int key) {
  if (!mask.hides_any(query, key_slice, key, keys)) return;
  scores.for_each([&](float& score, int band, int column) {
    if (mask.hides(query + lane_column() + column, key + lane_row(band))) score = -INFINITY;
  });
}

// A warp that sums both dK and dV for its keys.
template <class Element, int size, Tiling tiling>
class OwnKeys {
 public:
  using Factor = LeftFactor<Element, tiling.owned, size, tiling.held>;
  struct Memory {
    typename Factor::Overflow k, v;
  };

  __device__ __forceinline__ OwnKeys(Memory& memory, const Problem& p, const BlockWork& work,
                                     const Matrix<Element>& qkv, int key)
      : k_(memory.k, work.window(qkv, key, p.k_head(work.head))),
        v_(memory.v, work.window(qkv, key, p.v_head(work.head))) {}

  template <class Stage>
  __device__ __forceinline__ void add(const Problem& p, const Mask& mask, int key, const Stage& stage, int first,
                                      int query) {
    if (mask.hides_all(query, key_slice, key, tiling.owned)) return;
    Fragments<tiling.owned, key_slice> scores;
    Fragments<tiling.owned, key_slice> gradients;
    scores.add_product(k_, stage.q, first);
    gradients.add_product(v_, stage.out_gradient, first);
    apply_transposed_mask(scores, mask, query, key);
    differentiate(p, scores, gradients, Terms{stage.terms[first / key_slice]},
                  [&](int band, int /*column*/) { return key + lane_row(band); });
    v_sums_.add_product(scores, stage.out_gradient, first);
    k_sums_.add_product(gradients, stage.q, first);
  }

  // store(sums, whether they are dV), for each of its results.
  template <class Store>
  __device__ __forceinline__ void for_results(const Store& store) const {
    store(k_sums_, false);
    store(v_sums_, true);
  }

 private:
  struct Terms {
    __device__ float row_logsumexp(int /*band*/, int column) const {
      return LaneWords(all, SliceTerms::row_logsumexp)[column];
    }
    __device__ float row_term(int /*band*/, int column) const { return LaneWords(all, SliceTerms::row_term)[column]; }
    __device__ uint64_t noise_key(int /*band*/, int column) const { return noise_key_in(all, column); }

    const SliceTerms& all;
  };

  Factor k_, v_;
  Fragments<tiling.owned, size> k_sums_, v_sums_;
};

// A warp of a pair. The first holds K, forms P and sums dV. The second holds V, forms dS and sums dK. P passes from the
// first to the second, with a minus sign where dropout has removed a weight.
template <class Element, int size, Tiling tiling>
class PairedKeys {
 public:
  using Factor = LeftFactor<Element, tiling.owned, size, tiling.held>;
  using Scores = Fragments<tiling.owned, key_slice>;
  struct Memory {
    typename Factor::Overflow factor;
    Mailbox<key_slice> mailboxes[tiling.streamed / key_slice][tile_warps / 2][Scores::height];
  };

  __device__ __forceinline__ PairedKeys(Memory& memory, const Problem& p, const BlockWork& work,
                                        const Matrix<Element>& qkv, int key)
      : memory_(memory),
        factor_(memory.factor, work.window(qkv, key, forms_scores() ? p.k_head(work.head) : p.v_head(work.head))) {}

  template <class Stage>
  __device__ __forceinline__ void add(const Problem& p, const Mask& mask, int key, const Stage& stage, int first,
                                      int query) {
    const bool seen = !mask.hides_all(query, key_slice, key, tiling.owned);
    const SliceTerms& terms = stage.terms[first / key_slice];
    auto& mailboxes = memory_.mailboxes[first / key_slice][warp() / 2];
    Scores formed;
    if (seen) formed.add_product(factor_, forms_scores() ? stage.q : stage.out_gradient, first);
    const LaneWords subtracted(terms, forms_scores() ? SliceTerms::row_logsumexp : SliceTerms::row_term);
    if (seen && forms_scores()) {
      apply_transposed_mask(formed, mask, query, key);
      formed.for_each([&](float& score, int /*band*/, int column) {
        score = exp2f(fmaf(score, p.scale * log2_e, -subtracted[column]));
      });
      if (p.noise) {
        formed.for_each([&](float& weight, int band, int column) {
          if (!p.noise.keeps(noise_key_in(terms, column), key + lane_row(band))) weight = -weight;
        });
      }
      each<Scores::height>([&](int m) { mailboxes[m].send(formed.values[m]); });
      if (p.noise) formed.for_each([&](float& weight, int, int) { weight = weight < 0 ? 0 : weight * p.noise.scale; });
    }
    __syncthreads();
    if (!seen) return;
    if (!forms_scores()) {
      Scores weights;
      each<Scores::height>([&](int m) { mailboxes[m].receive(weights.values[m]); });
      formed.for_each_with(weights, [&](float& gradient, float weight, int /*band*/, int column) {
        gradient = fabsf(weight) * fmaf(gradient, weight < 0 ? 0 : p.noise.scale * p.scale, -subtracted[column]);
      });
    }
    sums_.add_product(formed, forms_scores() ? stage.out_gradient : stage.q, first);
  }

  template <class Store>
  __device__ __forceinline__ void for_results(const Store& store) const {
    store(sums_, forms_scores());
  }

 private:
  Memory& memory_;
  Factor factor_;
  Fragments<tiling.owned, size> sums_;
};

template <class Element, int size>
struct KeyMemory {
  static constexpr Tiling tiling = key_tiling(size);
  using Queries = QueryStream<Element, size, tiling>;
  using Keys = std::conditional_t<tiling.paired, PairedKeys<Element, size, tiling>, OwnKeys<Element, size, tiling>>;

  typename Queries::Stage stages[2];
  typename Keys::Memory keys;
};

template <class Element>
struct KeyTensors : BackwardTensors<Element> {
  Matrix<float> parts;  // where blocks share keys: dK | dV of all tokens, once for each part
};

template <class Element, int size>
__global__ void __launch_bounds__(tile_threads, 1)
    flash_key_gradient_kernel(const __grid_constant__ Problem p, const __grid_constant__ KeyTensors<Element> t) {
  using Memory = KeyMemory<Element, size>;
  constexpr Tiling tiling = Memory::tiling;
  if (!has_tensor_cores<Element>) __trap();
  const BlockWork work(p, tiling, /*last_tile_first=*/false);
  if (work.first >= work.mask.length) return;
  auto& memory = shared_memory<Memory>();
  typename Memory::Queries queries(memory.stages, p, work, t);

  const int key = work.first + (tiling.paired ? warp() / 2 : warp()) * tiling.owned;
  typename Memory::Keys keys(memory.keys, p, work, t.qkv, key);
  queries.run([&](const auto& stage, int first, int query) { keys.add(p, work.mask, key, stage, first, query); });

  keys.for_results([&](const auto& sums, bool of_values) {
    const int head = work.head + (of_values ? p.key_heads : 0);  // within dK | dV
    if (t.parts) {
      Window<float> part = work.window(t.parts, key, head);
      part.data += work.part * t.qkv.rows * t.parts.stride;
      return sums.store_floats(part);
    }
    sums.store(work.window(t.qkv_gradient, key, p.heads + head));
    t.warp_sums.store(sums, work, key, head * p.head_size, p.head_size);
  });
}

template <class Element>
struct SumOfParts {
  __device__ void operator()(int64_t token, int64_t column, Pack (&results)[1]) const {
    results[0] = {};
    for (int64_t row = token; row < parts.rows; row += to.rows) results[0] += parts.load(row, column);
    to.store(token, column, results[0]);
  }

  Matrix<Element> to;
  Matrix<float> parts;
};

// With few key heads and few rows, all blocks run at once. The GPU then waits for the blocks of the first keys, since
// every query sees those keys. So each tile is split among enough blocks that no block has more than an even share of
// the work. A part of fewer than 1024 queries would cost more in partial sums than it saves.
int64_t parts_for_even_work(const FlashLaunch& flash, const Attention& attention, int64_t block_keys) {
  constexpr int64_t blocks_on_multiprocessor = 2;
  constexpr int64_t fewest_queries = 1024;
  int64_t all = 0;
  int64_t longest = 0;
  for (size_t row = 1; row < attention.row_offsets.size(); ++row) {
    const int64_t length = attention.row_offsets[row] - attention.row_offsets[row - 1];
    for (int64_t key = 0; key < length; key += block_keys) {
      const int64_t queries = attention.causal ? std::min(length - key, block_keys - 1 + attention.reach()) : length;
      all += queries * attention.heads;
      longest = std::max(longest, queries * attention.group);
    }
  }
  const int64_t even_share = all / (blocks_on_multiprocessor * flash.queue.multiprocessors);
  return (longest + even_share / 2) / std::max(even_share, fewest_queries);
}

}  // namespace

void flash_key_gradient(const Queue& queue, const FlashGradients& tensors, const Attention& attention) {
  const Tensor& qkv = tensors.qkv;
  const int64_t first = tensors.out.columns;
  const Tensor gradient = tensors.qkv_gradient.column_range(first, qkv.columns - first);
  if (gradient.elements() == 0) return;
  FlashLaunch flash(queue, qkv, attention);
  with_kernel_size(qkv.type, attention.head_size(qkv), [&]<class Element, int size>(Element, KernelSize<size>) {
    using Memory = KeyMemory<Element, size>;
    const auto start = [&](const WarpSums& sums, const Tensor& parts) {
      flash.start("flash attention's key gradient", flash_key_gradient_kernel<Element, size>, Memory::tiling,
                  sizeof(Memory), attention.key_heads(), KeyTensors<Element>{{tensors, sums}, parts},
                  parts ? static_cast<int>(parts.rows / qkv.rows) : 1);
    };
    const int64_t count = std::min(parts_for_even_work(flash, attention, Memory::tiling.block_tokens()),
                                   flash.queue.scratch.bytes() / (gradient.elements() * size_of(DType::fp32)));
    if (count <= 1) {
      return with_column_sums(flash, tensors, Memory::tiling.owned, first, gradient.columns,
                              [&](const WarpSums& sums) { start(sums, {}); });
    }
    const Tensor parts = Tensor::dense(flash.queue.scratch.data, DType::fp32, count * qkv.rows, gradient.columns);
    start({}, parts);
    map_packs(queue, "sum of the key gradient's parts", gradient, SumOfParts<Element>{gradient, parts});
    if (tensors.column_sums)
      add_column_sums(queue, tensors.column_sums.column_range(first, gradient.columns), gradient);
  });
}

}  // namespace shardwise::cuda
