// Attention on the tensor cores, in tiles with a running softmax, as in FlashAttention-2. Scores never leave the
// registers. Backward is two kernels, one that owns queries and one that owns keys, so it needs no atomics.
// Blocks are laid out as [tile, head, row]. Exponentials are in base 2, which is one instruction.
#include <cmath>

#include "runtime/cuda/kernels/tiles.cuh"

namespace shardwise::cuda {
namespace {

constexpr int rows_per_launch = 128;  // their offsets are kernel arguments
constexpr float log2_e = 1.4426950409F;

template <class Element>
struct Problem {
  __device__ int first_token() const { return offsets[blockIdx.z]; }
  __device__ int length() const { return offsets[blockIdx.z + 1] - offsets[blockIdx.z]; }
  __device__ int k_head(int key_head) const { return heads + key_head; }
  __device__ int v_head(int key_head) const { return heads + heads / group + key_head; }
  __device__ int last_key(int query) const { return causal ? query : length() - 1; }
  __device__ bool hides(int query, int key) const { return key > last_key(query) || query - key >= reach; }
  // Whether any query of a tile misses any key of one.
  __device__ bool hides_any(int first_query, int queries, int first_key) const {
    return hides(first_query, first_key + tile_rows - 1) || hides(first_query + queries - 1, first_key);
  }
  __device__ int first_key_tile(int first_query) const {
    return (first_query < reach ? 0 : first_query - reach + 1) / tile_rows * tile_rows;
  }

  // A head's columns of a tile of tokens, counted within the row.
  template <int rows, int size>
  __device__ void fetch(Tile<Element, rows, size>& tile, const Matrix<Element>& from, int first, int head) const {
    tile.fetch(from, first_token() + first, head * size, length() - first);
  }
  template <int size>
  __device__ void store(const Fragments<size>& sums, int first, int head) const {
    sums.store(out, first_token() + first, head * size, length() - first);
  }

  Matrix<Element> qkv, out, out_gradient;  // in backward, `out` is the gradient of qkv
  Matrix<float> log_sums, row_terms;
  Noise noise;
  int heads, group, reach;
  bool causal;
  float scale;
  int32_t offsets[rows_per_launch + 1];
};

// The tiles with the most keys start first.
__device__ int first_query_of_block() { return static_cast<int>(gridDim.x - 1 - blockIdx.x) * tile_rows; }

// What backward knows of a query. A row's padding has zeros here and in its tiles, and so adds nothing.
struct QueryTerms {
  template <class Element>
  __device__ static QueryTerms of(const Problem<Element>& p, int query, int head) {
    if (query >= p.length()) return {};
    const int64_t token = p.first_token() + query;
    return {p.log_sums(token, head) * log2_e, p.row_terms(token, head), p.noise.key(token, head)};
  }

  // From a score and its weight's gradient, to its weight after dropout and its own gradient.
  template <class Element>
  __device__ void differentiate(const Problem<Element>& p, float& score, float& gradient, int key) const {
    const float weight = exp2f(fmaf(score, p.scale * log2_e, -log_sum));
    score = p.noise ? p.noise.apply(weight, noise_key, key) : weight;
    gradient = fmaf(score, gradient, -weight * row_term) * p.scale;
  }

  float log_sum;
  float row_term;
  uint64_t noise_key;
};

template <class Element, int size>
struct ForwardTiles {
  Tile<Element, tile_rows, size> q, k, v;
};

template <class Element, int size>
__global__ void __launch_bounds__(tile_threads) forward_kernel(const __grid_constant__ Problem<Element> p) {
  const int first_query = first_query_of_block();
  if (first_query >= p.length()) return;
  auto& tiles = shared_memory<ForwardTiles<Element, size>>();
  const int head = static_cast<int>(blockIdx.y);
  const int key_head = head / p.group;
  Fragments<size> sums;
  const auto query = [&](int half) { return first_query + sums.row(half); };
  float maxima[2] = {-1e30F, -1e30F};  // finite, since a window may hide a query's whole first tile
  float totals[2] = {};                // this lane's share
  uint64_t noise_keys[2] = {};
  each<2>([&](int half) {
    if (query(half) < p.length()) noise_keys[half] = p.noise.key(p.first_token() + query(half), head);
  });

  p.fetch(tiles.q, p.qkv, first_query, head);
  p.fetch(tiles.k, p.qkv, p.first_key_tile(first_query), p.k_head(key_head));
  for (int first_key = p.first_key_tile(first_query); first_key <= p.last_key(first_query); first_key += tile_rows) {
    // Each of K and V arrives while the other is in use.
    await_copies();
    __syncthreads();
    p.fetch(tiles.v, p.qkv, first_key, p.v_head(key_head));
    Fragments<tile_rows> scores;
    scores.add_product(tiles.q, tiles.k);
    await_copies();
    __syncthreads();
    if (first_key + tile_rows <= p.last_key(first_query))
      p.fetch(tiles.k, p.qkv, first_key + tile_rows, p.k_head(key_head));

    if (p.hides_any(first_query, tile_rows, first_key)) {
      scores.for_each([&](float& score, int half, int key) {
        if (p.hides(query(half), first_key + key)) score = -INFINITY;
      });
    }
    const float scale = p.scale * log2_e;
    float shrink[2] = {-INFINITY, -INFINITY};
    scores.for_each([&](float score, int half, int /*key*/) { shrink[half] = fmaxf(shrink[half], score); });
    each<2>([&](int half) {
      const float maximum = fmaxf(maxima[half], across_lanes<4>(shrink[half], Larger{}) * scale);
      shrink[half] = exp2f(maxima[half] - maximum);
      maxima[half] = maximum;
      totals[half] *= shrink[half];
    });
    sums.for_each([&](float& sum, int half, int /*column*/) { sum *= shrink[half]; });
    scores.for_each([&](float& score, int half, int /*key*/) {
      score = exp2f(fmaf(score, scale, -maxima[half]));
      totals[half] += score;
    });
    if (p.noise) {
      scores.for_each(
          [&](float& weight, int half, int key) { weight = p.noise.apply(weight, noise_keys[half], first_key + key); });
    }
    sums.add_product(scores, tiles.v);
  }

  each<2>([&](int half) {
    const float total = across_lanes<4>(totals[half]);
    if (lane() % 4 == 0 && query(half) < p.length()) {
      p.log_sums(p.first_token() + query(half), head) = (maxima[half] + log2f(total)) / log2_e;
    }
    totals[half] = 1 / total;
  });
  sums.for_each([&](float& sum, int half, int /*column*/) { sum *= totals[half]; });
  p.store(sums, first_query, head);
}

template <class Element, int size>
struct QueryTiles {
  Tile<Element, tile_rows, size> q, out_gradient, k, v;
};

// With P the softmax and D the row terms: dS = P * (dO V' - D), and dQ = dS K.
template <class Element, int size>
__global__ void __launch_bounds__(tile_threads) query_gradient_kernel(const __grid_constant__ Problem<Element> p) {
  const int first_query = first_query_of_block();
  if (first_query >= p.length()) return;
  auto& tiles = shared_memory<QueryTiles<Element, size>>();
  const int head = static_cast<int>(blockIdx.y);
  const int key_head = head / p.group;
  Fragments<size> sums;
  const QueryTerms terms[2] = {QueryTerms::of(p, first_query + sums.row(0), head),
                               QueryTerms::of(p, first_query + sums.row(1), head)};

  p.fetch(tiles.q, p.qkv, first_query, head);
  p.fetch(tiles.out_gradient, p.out_gradient, first_query, head);
  p.fetch(tiles.v, p.qkv, p.first_key_tile(first_query), p.v_head(key_head));
  for (int first_key = p.first_key_tile(first_query); first_key <= p.last_key(first_query); first_key += tile_rows) {
    await_copies();
    __syncthreads();
    p.fetch(tiles.k, p.qkv, first_key, p.k_head(key_head));
    Fragments<tile_rows> gradients;
    gradients.add_product(tiles.out_gradient, tiles.v);
    await_copies();
    __syncthreads();
    if (first_key + tile_rows <= p.last_key(first_query))
      p.fetch(tiles.v, p.qkv, first_key + tile_rows, p.v_head(key_head));

    Fragments<tile_rows> scores;
    scores.add_product(tiles.q, tiles.k);
    if (p.hides_any(first_query, tile_rows, first_key)) {
      scores.for_each([&](float& score, int half, int key) {
        if (p.hides(first_query + sums.row(half), first_key + key)) score = -INFINITY;
      });
    }
    scores.for_each_with(gradients, [&](float& score, float& gradient, int half, int key) {
      terms[half].differentiate(p, score, gradient, first_key + key);
    });
    sums.add_product(gradients, tiles.k);
  }
  p.store(sums, first_query, head);
}

template <class Element, int size>
struct KeyTiles {
  // Two sums of a whole head's width leave registers for only so many queries.
  static constexpr int queries = size > 64 ? 16 : 32;
  struct Stage {
    Tile<Element, queries, size> q, out_gradient;
    QueryTerms terms[queries];
  };

  Tile<Element, tile_rows, size> k, v;
  Stage stages[2];
};

// dV = P' dO and dK = dS' Q, over the queries of every head that shares this key head. The scores are formed
// transposed, so that they are left factors as they stand.
template <class Element, int size>
__global__ void __launch_bounds__(tile_threads) key_gradient_kernel(const __grid_constant__ Problem<Element> p) {
  using Tiles = KeyTiles<Element, size>;
  constexpr int queries = Tiles::queries;
  const int first_key = static_cast<int>(blockIdx.x) * tile_rows;
  if (first_key >= p.length()) return;
  auto& tiles = shared_memory<Tiles>();
  const int key_head = static_cast<int>(blockIdx.y);
  const int earliest_query = p.causal ? first_key : 0;
  const int reached = std::min(p.length() - earliest_query, tile_rows - 1 + p.reach);
  const int query_tiles = (reached + queries - 1) / queries;
  const auto first_query = [&](int step) { return earliest_query + step % query_tiles * queries; };
  const auto fetch = [&](int step) {
    auto& stage = tiles.stages[step % 2];
    const int head = key_head * p.group + step / query_tiles;
    p.fetch(stage.q, p.qkv, first_query(step), head);
    p.fetch(stage.out_gradient, p.out_gradient, first_query(step), head);
    if (threadIdx.x < queries) stage.terms[threadIdx.x] = QueryTerms::of(p, first_query(step) + threadIdx.x, head);
  };

  p.fetch(tiles.k, p.qkv, first_key, p.k_head(key_head));
  p.fetch(tiles.v, p.qkv, first_key, p.v_head(key_head));
  fetch(0);
  Fragments<size> k_sums;
  Fragments<size> v_sums;
  for (int step = 0; step < p.group * query_tiles; ++step) {
    await_copies();
    __syncthreads();
    if (step + 1 < p.group * query_tiles) fetch(step + 1);
    const auto& stage = tiles.stages[step % 2];
    Fragments<queries> scores;
    Fragments<queries> gradients;
    scores.add_product(tiles.k, stage.q);
    gradients.add_product(tiles.v, stage.out_gradient);
    if (const int first = first_query(step); p.hides_any(first, queries, first_key)) {
      scores.for_each([&](float& score, int half, int query) {
        if (p.hides(first + query, first_key + scores.row(half))) score = -INFINITY;
      });
    }
    scores.for_each_with(gradients, [&](float& score, float& gradient, int half, int query) {
      stage.terms[query].differentiate(p, score, gradient, first_key + scores.row(half));
    });
    v_sums.add_product(scores, stage.out_gradient);
    k_sums.add_product(gradients, stage.q);
  }
  p.store(k_sums, first_key, p.k_head(key_head));
  p.store(v_sums, first_key, p.v_head(key_head));
}

struct Tensors {
  Tensor qkv, out, out_gradient, log_sums, row_terms;
};

template <class Element, int size>
void launch_rows(const Queue& queue, const Tensors& t, const Attention& attention) {
  Problem<Element> problem{t.qkv,
                           t.out,
                           t.out_gradient,
                           t.log_sums,
                           t.row_terms,
                           attention.dropout,
                           static_cast<int>(attention.heads),
                           static_cast<int>(attention.group),
                           static_cast<int>(attention.reach()),
                           attention.causal,
                           attention.scale,
                           {}};
  for (size_t first = 0; first + 1 < attention.row_offsets.size(); first += rows_per_launch) {
    const size_t rows = std::min<size_t>(rows_per_launch, attention.row_offsets.size() - 1 - first);
    std::copy_n(&attention.row_offsets[first], rows + 1, problem.offsets);
    int32_t longest = 0;
    for (size_t row = 0; row < rows; ++row)
      longest = std::max(longest, problem.offsets[row + 1] - problem.offsets[row]);
    const auto grid = [&](int64_t heads, size_t shared_bytes) {
      const dim3 blocks(block_count(divide_up(longest, tile_rows)), block_count(heads), block_count(rows));
      return Grid{blocks, tile_threads, shared_bytes};
    };
    if (!t.out_gradient) {
      launch(queue, "flash attention", forward_kernel<Element, size>,
             grid(attention.heads, sizeof(ForwardTiles<Element, size>)), problem);
      continue;
    }
    launch(queue, "flash attention's query gradient", query_gradient_kernel<Element, size>,
           grid(attention.heads, sizeof(QueryTiles<Element, size>)), problem);
    launch(queue, "flash attention's key gradient", key_gradient_kernel<Element, size>,
           grid(attention.key_heads(), sizeof(KeyTiles<Element, size>)), problem);
  }
}

void launch_flash(const Queue& queue, const Tensors& t, const Attention& attention) {
  const bool wide = attention.head_size(t.qkv) == 128;
  if (t.qkv.type == DType::bf16) return (wide ? launch_rows<Bf16, 128> : launch_rows<Bf16, 64>)(queue, t, attention);
  (wide ? launch_rows<Fp16, 128> : launch_rows<Fp16, 64>)(queue, t, attention);
}

}  // namespace

bool flash_is_compiled() {
  cudaFuncAttributes attributes{};
  void (*const kernel)(Problem<Fp16>) = forward_kernel<Fp16, 64>;
  check(cudaFuncGetAttributes(&attributes, reinterpret_cast<const void*>(kernel)),
        "finding this GPU's architecture among the build's (CMAKE_CUDA_ARCHITECTURES)");
  return attributes.ptxVersion >= 80;
}

bool flash_takes(const Attention& attention, std::initializer_list<Tensor> tensors) {
  const int64_t size = attention.head_size(*tensors.begin());
  return (size == 64 || size == 128) && attention.scale > 0 &&
         std::all_of(tensors.begin(), tensors.end(), [](const Tensor& tensor) {
           return size_of(tensor.type) == 2 && reinterpret_cast<uintptr_t>(tensor.data) % 16 == 0 &&
                  tensor.stride % pack_size == 0;
         });
}

void flash_forward(const Queue& queue, const Tensor& out, const Tensor& log_sums, const Tensor& qkv,
                   const Attention& attention) {
  launch_flash(queue, {qkv, out, {}, log_sums, {}}, attention);
}

void flash_backward(const Queue& queue, const Tensor& qkv_gradient, const Tensor& out_gradient, const Tensor& log_sums,
                    const Tensor& row_terms, const Tensor& qkv, const Attention& attention) {
  launch_flash(queue, {qkv, qkv_gradient, out_gradient, log_sums, row_terms}, attention);
}

}  // namespace shardwise::cuda
