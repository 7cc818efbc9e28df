// What the flash attention kernels share. As in FlashAttention-2, scores never leave the registers.
//
// In each kernel a block owns some tokens of one head of one row, and the tokens that they meet stream past it. One
// launch takes all rows of a micro-batch. Exponentials are in base 2, which is one instruction.
#pragma once

#include <cmath>

#include "runtime/cuda/kernels/flash/tiles.cuh"

namespace shardwise::cuda {

constexpr float log2_e = 1.4426950409F;

// How a kernel divides its work. Each is chosen to stay within 255 registers a thread, and within 49 KiB of shared
// memory, so that two blocks fit an SM of sm_86 and sm_89. Only backward at heads above 128 takes more.
struct Tiling {
  constexpr int block_tokens() const { return owned * (paired ? tile_warps / 2 : tile_warps); }

  int owned;            // tokens of a warp, or of a pair of warps
  int streamed;         // tokens that arrive in shared memory together
  int slice;            // of those, how many a warp has scores for at once
  int held;             // columns of each left factor that stay in registers
  bool paired = false;  // two warps own the same tokens, and each holds one of backward's two left factors
};

// Which keys a query sees. Both count from the start of their row.
struct Mask {
  __device__ int last_key(int query) const { return causal ? query : length - 1; }
  __device__ bool hides(int query, int key) const { return key > last_key(query) || query - key >= reach; }
  // For `queries` from `query` on, against `keys` from `key` on.
  __device__ bool hides_any(int query, int queries, int key, int keys) const {
    return hides(query, key + keys - 1) || hides(query + queries - 1, key);
  }
  // It is also true for queries beyond the row's end.
  __device__ bool hides_all(int query, int queries, int key, int keys) const {
    return query >= length || key >= end_key(query + queries) || key + keys <= first_key(query);
  }

  __device__ int first_key(int query) const { return std::max(0, query - reach + 1); }
  __device__ int end_key(int end_query) const { return causal ? std::min(end_query, length) : length; }
  __device__ int first_query(int key) const { return causal ? key : 0; }
  __device__ int end_query(int end_key) const { return std::min(end_key - 1 + reach, length); }

  int length, reach;
  bool causal;
};

// Deals a launch's blocks out to rows, heads and tiles. A GPU starts blocks in order, so within each group of heads
// the longest tiles come first; the groups keep what the running blocks read within the L2 cache.
struct BlockMap {
  static constexpr int most_group_heads = 32;
  static constexpr int inline_offsets = 256;

  __device__ int offset(int row) const { return stored_offsets != nullptr ? stored_offsets[row] : offsets[row]; }

  int rows, heads, tiles, group_heads;  // each part of a head counts as one
  int parts;                            // blocks that share the work on one tile of one head
  const int32_t* stored_offsets;        // of the rows, where they are too many for kernel arguments
  int32_t offsets[inline_offsets];
};

// One launch's attention, apart from its tensors.
struct Problem {
  __device__ int k_head(int key_head) const { return heads + key_head; }
  __device__ int v_head(int key_head) const { return heads + key_heads + key_head; }

  int heads, key_heads, group, head_size, reach;
  bool causal;
  float scale;
  Noise noise;
  BlockMap map;
};

// This block's share of a problem. It has none unless `first` lies within the row.
struct BlockWork {
  __device__ BlockWork(const Problem& p, const Tiling& tiling, bool last_tile_first) : head_size(p.head_size) {
    const BlockMap& map = p.map;
    const unsigned round = blockIdx.x / map.group_heads;
    const unsigned row_head = round / map.tiles * map.group_heads + blockIdx.x % map.group_heads;
    const auto tile = static_cast<int>(round % map.tiles);
    row = static_cast<int>(row_head / map.heads);
    head = static_cast<int>(row_head % map.heads) / map.parts;
    part = static_cast<int>(row_head % map.heads) % map.parts;
    first = (last_tile_first ? map.tiles - 1 - tile : tile) * tiling.block_tokens();
    row_start = row < map.rows ? map.offset(row) : 0;
    mask = {row < map.rows ? map.offset(row + 1) - row_start : 0, p.reach, p.causal};
  }

  // One head's columns of the row's tokens from `token` on.
  template <class Element>
  __device__ Window<Element> window(const Matrix<Element>& matrix, int token, int its_head) const {
    const auto stride = static_cast<int>(matrix.stride);
    return {matrix.data + int64_t{row_start + token} * stride + its_head * head_size, stride, mask.length - token,
            head_size};
  }

  int head_size, row, head, part, first, row_start;
  Mask mask;
};

// Streams `count` tokens past the block. use(stage, first token in the stage, tokens before) gets them a slice at a
// time, while source.fetch(stage) fills the other stage with the next. source.finish(stage) comes just before the
// barrier after which that stage is used. The source has fetched the first stage already, so that the kernel's other
// loads overlap with that.
template <Tiling tiling, class Stage, class Source, class Use>
__device__ __forceinline__ void stream_past(Stage (&stages)[2], unsigned count, Source& source, const Use& use) {
#pragma unroll 1
  for (unsigned done = 0; done < count; done += tiling.slice) {
    const unsigned turn = done / tiling.streamed % 2;
    const unsigned first = tiling.slice < tiling.streamed ? done % tiling.streamed : 0;
    if (first == 0) {
      source.finish(stages[turn]);
      __syncthreads();
      if (done + tiling.streamed < count) source.fetch(stages[1 - turn]);
    }
    use(stages[turn], static_cast<int>(first), static_cast<int>(done));
  }
}

// The keys and values that a block of queries sees.
template <class Element, int size, Tiling tiling>
class KeyStream {
 public:
  using KeyTile = Tile<Element, tiling.streamed, size>;
  struct Stage {
    KeyTile k, v;
  };

  // Starts the first copy.
  __device__ __forceinline__ KeyStream(Stage (&stages)[2], const Problem& p, const BlockWork& work,
                                       const Matrix<Element>& qkv)
      : stages_(stages),
        work_(work),
        first_key_(work.mask.first_key(work.first)),
        keys_to_values_(p.key_heads * p.head_size),
        next_(KeyTile::share_of(work.window(qkv, first_key_, p.k_head(work.head / p.group)))) {
    fetch(stages[0]);
  }

  // use(stage, first key in the stage, first key in the row), for each slice.
  template <class Use>
  __device__ __forceinline__ void run(const Use& use) {
    stream_past<tiling>(stages_, work_.mask.end_key(work_.first + tiling.block_tokens()) - first_key_, *this,
                        [&](const Stage& stage, int first, int before) { use(stage, first, first_key_ + before); });
  }

  __device__ __forceinline__ void fetch(Stage& stage) {
    stage.k.fetch(next_);
    stage.v.fetch({next_.data + keys_to_values_, next_.stride, next_.rows, next_.columns});
    next_ = next_.from(tiling.streamed, 0);
  }
  __device__ __forceinline__ void finish(Stage& /*stage*/) const { await_copies(); }

 private:
  Stage (&stages_)[2];
  const BlockWork& work_;
  int first_key_, keys_to_values_;
  Window<Element> next_;
};

// Sets the scores that the mask hides to minus infinity. Their rows are queries.
template <int queries, int keys>
__device__ __forceinline__ void apply_mask(Fragments<queries, keys>& scores, const Mask& mask, int query, int key) {
  if (!mask.hides_any(query, queries, key, keys)) return;
  scores.for_each([&](float& score, int band, int column) {
    const int own_query = query + lane_row(band);
    const int own_key = key + lane_column();
    if (column > mask.last_key(own_query) - own_key || column <= own_query - mask.reach - own_key) score = -INFINITY;
  });
}

// The host's side: a problem, and the grids of its kernels.
class FlashLaunch {
 public:
  FlashLaunch(const Queue& its_queue, const Tensor& qkv, const Attention& attention)
      : queue(its_queue),
        problem_{static_cast<int>(attention.heads),
                 static_cast<int>(attention.key_heads()),
                 static_cast<int>(attention.group),
                 static_cast<int>(attention.head_size(qkv)),
                 static_cast<int>(attention.reach()),
                 attention.causal,
                 attention.scale,
                 attention.dropout,
                 {}} {
    const std::span<const int32_t> offsets = attention.row_offsets;
    BlockMap& map = problem_.map;
    for (size_t row = 1; row < offsets.size(); ++row, ++map.rows)
      longest = std::max(longest, offsets[row] - offsets[row - 1]);
    if (offsets.size() <= BlockMap::inline_offsets) {
      std::ranges::copy(offsets, map.offsets);
      return;
    }
    const Tensor stored = queue.take(DType::int32, 1, std::ssize(offsets));
    write_numbers(queue, stored.row<int32_t>(), offsets);
    map.stored_offsets = stored.row<int32_t>();
  }

  int64_t rows() const { return problem_.map.rows; }

  // With `parts` blocks for each tile of each of `heads` heads, in every row.
  template <class Tensors>
  void start(const char* name, void (*kernel)(Problem, Tensors), const Tiling& tiling, size_t shared_bytes,
             int64_t heads, const Tensors& tensors, int parts = 1) {
    if (longest == 0) return;
    BlockMap& map = problem_.map;
    heads *= parts;
    map.heads = static_cast<int>(heads);
    map.parts = parts;
    map.tiles = static_cast<int>(divide_up(longest, tiling.block_tokens()));
    map.group_heads = static_cast<int>(std::min<int64_t>(map.rows * heads, BlockMap::most_group_heads));
    const unsigned blocks = block_count(round_up(map.rows * heads, map.group_heads) * map.tiles);
    launch(queue, name, kernel, {blocks, tile_threads, shared_bytes}, problem_, tensors);
  }

  Queue queue;          // with the scratch memory that the problem leaves
  int32_t longest = 0;  // of the rows

 private:
  Problem problem_;
};

template <int size>
struct KernelSize {};

// body(Element{}, KernelSize<size>{}), where `size` is the smallest compiled head size that holds the real one.
template <class Body>
void with_kernel_size(DType type, int64_t head_size, const Body& body) {
  const auto with_size = [&](auto element) {
    if (head_size <= 64) return body(element, KernelSize<64>{});
    if (head_size <= 96) return body(element, KernelSize<96>{});
    if (head_size <= 128) return body(element, KernelSize<128>{});
    return body(element, KernelSize<256>{});
  };
  type == DType::bf16 ? with_size(Bf16{}) : with_size(Fp16{});
}

}  // namespace shardwise::cuda
