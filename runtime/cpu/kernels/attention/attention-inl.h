// Attention in square tiles. None is touched of which no query sees any key, and memory is linear in a row's length.
// A task is one query head of one row, or a part of it where there are more threads. Parts change no bit.
#if defined(SHARDWISE_KERNELS_ATTENTION_TOGGLE) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDWISE_KERNELS_ATTENTION_TOGGLE
#undef SHARDWISE_KERNELS_ATTENTION_TOGGLE
#else
#define SHARDWISE_KERNELS_ATTENTION_TOGGLE
#endif

#include "runtime/cpu/kernels/attention/attention_tiles-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardwise::HWY_NAMESPACE {

// Both passes take one tile of queries past all their keys. Squares are [keys, queries].
struct ForwardScratch {
  explicit ForwardScratch(const AttentionTiles& tiles)
      : k(tiles.take_operand(Side::left, TileOperand::dotted)),
        v(tiles.take_operand(Side::left, TileOperand::weighted)),
        q(tiles.take_operand(Side::right, TileOperand::dotted)),
        scores(tiles.take(DType::fp32, tiles.side, tiles.side)),
        weights(tiles.take_rounded(scores)),
        out_sums(tiles.take(DType::fp32, tiles.side, tiles.width)) {}

  TileOperand k, v, q;
  Tensor scores, weights, out_sums;
};

struct BackwardScratch {
  explicit BackwardScratch(const AttentionTiles& tiles)
      : k(tiles.take_operand(Side::left, TileOperand::both)),
        v(tiles.take_operand(Side::left, TileOperand::dotted)),
        q(tiles.take_operand(Side::right, TileOperand::both)),
        out_gradient(tiles.take_operand(Side::right, TileOperand::both)) {
    for (Tensor* sums : {&k_sums, &v_sums}) *sums = tiles.take(DType::fp32, tiles.count * tiles.side, tiles.width);
    q_sums = tiles.take(DType::fp32, tiles.side, tiles.width);
    squares.scores = tiles.take(DType::fp32, tiles.side, tiles.side);
    squares.weight_gradients = tiles.take(DType::fp32, tiles.side, tiles.side);
    squares.weights = tiles.take_rounded(squares.scores);
    squares.score_gradients = tiles.take_rounded(squares.weight_gradients);
  }

  TileOperand k, v, q, out_gradient;
  Tensor k_sums, v_sums;  // of the whole row
  Tensor q_sums;
  SoftmaxTiles squares;
};

// Where the query heads of a group add up their gradients of k | v, one after the other.
inline Tensor take_group_sums(Carver& memory, int64_t longest_row, int64_t head_size, int64_t group) {
  return memory.take(DType::fp32, group > 1 ? longest_row : 0, 2 * head_size);
}

struct TileRange {
  bool empty() const { return first >= end; }
  bool contains(int64_t tile) const { return first <= tile && tile < end; }

  int64_t first = 0;
  int64_t end = 0;
};

// The tensors of a backward pass, apart from q | k | v.
struct AttentionGradients {
  Tensor qkv_gradient, out_gradient, out, logsumexp;
};

class AttentionHead {
 public:
  AttentionHead(Worker& worker, Arithmetic arithmetic, const Attention& attention, const Tensor& qkv, int64_t row,
                int64_t head)
      : gemm_(worker.gemm),
        attention_(attention),
        qkv_(qkv),
        head_(head),
        k_head_(attention.heads + head_ / attention.group),
        v_head_(k_head_ + attention.key_heads()),
        size_(attention.head_size(qkv)),
        first_token_(attention.row_offsets[row]),
        length_(attention.row_offsets[row + 1] - first_token_),
        tiles_(worker.memory, arithmetic, length_, size_),
        first_read_(!attention.unread || attention.reach() < length_
                        ? 0
                        : std::min(*attention.unread.row<int32_t>(row) / tiles_.side,
                                   std::max<int64_t>(0, tiles_.count - 1))) {}

  const AttentionTiles& tiles() const { return tiles_; }
  TileRange share(int64_t part, int64_t parts) const {
    return {part * tiles_.count / parts, (part + 1) * tiles_.count / parts};
  }

  void forward(const ForwardScratch& s, const Tensor& out, const Tensor& logsumexp, TileRange queries) const {
    queries.first = std::max(queries.first, first_read_);
    if (queries.empty()) return;
    for (int64_t j = keys_of(queries.first).first; j < keys_of(queries.end - 1).end; ++j) pack_keys(s.k, s.v, j);
    for (int64_t i = queries.first; i < queries.end; ++i) {
      tiles_.pack(s.q, 0, tile_of(qkv_, head_, i));
      const QueryMasks masks = masks_of(i);
      RunningSoftmax softmax(masks, attention_.scale);
      const auto add = tiles_.type == DType::fp32 ? &RunningSoftmax::add<float> : &RunningSoftmax::add<Bf16>;
      const TileRange keys = keys_of(i);
      for (int64_t j = keys.first; j < keys.end; ++j) {
        const Square square = square_of(i, j);
        tiles_.fill_square(gemm_, square, s.scores, s.k, j, s.q);
        (softmax.*add)(s.weights, s.scores, square);
        if (j > keys.first) softmax.decay(s.out_sums);
        tiles_.sum_over_keys(gemm_, square, s.out_sums, s.weights, s.v, j, j > keys.first);
      }
      softmax.normalise(s.out_sums);
      const Tensor result = tile_of(out, head_, i);
      convert_block(result, s.out_sums);
      for (int64_t query = 0; query < result.rows; ++query)
        logsumexp.row<float>(first_token_ + i * tiles_.side + query)[head_] = softmax.row_logsumexp(query);
    }
  }

  // With P the softmax and D = rowsum(dO * O): dV = P' dO, dS = P * (dO V' - D), dQ = dS K, dK = dS' Q.
  // It finds dQ for the tiles in `queries`, and leaves dK and dV of those in `keys` for store_key_gradients().
  void backward(const BackwardScratch& s, const AttentionGradients& g, TileRange queries, TileRange keys) const {
    int64_t packed = 0;  // the end of the key tiles that are ready
    for (int64_t i = queries.first; i < std::min(queries.end, first_read_); ++i) {
      const Tensor unread = tile_of(g.qkv_gradient, head_, i);
      for (int64_t query = 0; query < unread.rows; ++query)
        std::memset(unread.row(query), 0, size_ * size_of(unread.type));
    }
    for (int64_t i = first_read_; i < tiles_.count; ++i) {
      TileRange seen = keys_of(i);
      if (!queries.contains(i)) seen = {std::max(seen.first, keys.first), std::min(seen.end, keys.end)};
      if (seen.empty()) continue;
      for (packed = std::max(packed, seen.first); packed < seen.end; ++packed) pack_keys(s.k, s.v, packed);
      backward_tile(s, g, i, seen, queries.contains(i), keys);
    }
  }

  // The heads of a group must call it in their order.
  void store_key_gradients(const BackwardScratch& s, const Tensor& qkv_gradient, const Tensor& group_sums,
                           TileRange keys) const {
    if (keys.empty()) return;
    const int64_t member = head_ % attention_.group;
    const auto add = [&](const Tensor& all_terms, int64_t head, int64_t column) {
      const Tensor gradient = tiles_.tokens(part(qkv_gradient, head), keys.first, keys.end);
      const Tensor terms = all_terms.row_range(keys.first * tiles_.side, gradient.rows);
      if (attention_.group == 1) return convert_block(gradient, terms);
      const Tensor sums = group_sums.row_range(0, gradient.rows).column_range(column, size_);
      if (member == 0) return convert_block(sums, terms);
      for (int64_t key = 0; key < sums.rows; ++key) add_row(sums.row<float>(key), terms.row<float>(key), size_);
      if (member + 1 == attention_.group) convert_block(gradient, sums);
    };
    add(s.k_sums, k_head_, 0);
    add(s.v_sums, v_head_, size_);
  }

 private:
  // This row's tokens and a head's columns. The heads of q, k and v are counted through.
  Tensor part(const Tensor& tensor, int64_t head) const {
    return tensor.row_range(first_token_, length_).column_range(head * size_, size_);
  }
  Tensor tile_of(const Tensor& tensor, int64_t head, int64_t tile) const {
    return tiles_.tokens(part(tensor, head), tile, tile + 1);
  }
  TileRange keys_of(int64_t i) const {
    return {attention_.first_key(i * tiles_.side) / tiles_.side, attention_.causal ? i + 1 : tiles_.count};
  }
  QueryMasks masks_of(int64_t i) const {
    return {attention_, first_token_, length_, head_, i * tiles_.side, tiles_.side};
  }
  Square square_of(int64_t i, int64_t j) const {
    return {j * tiles_.side, tiles_.side, attention_.causal && i == j ? tiles_.diagonal_band() : tiles_.side};
  }
  void pack_keys(const TileOperand& k, const TileOperand& v, int64_t j) const {
    tiles_.pack(k, j, tile_of(qkv_, k_head_, j));
    tiles_.pack(v, j, tile_of(qkv_, v_head_, j));
  }

  QueryTerms terms_of(const AttentionGradients& g, int64_t i) const {
    QueryTerms terms;
    terms.logsumexp.fill(infinity);
    const Tensor out = tile_of(g.out, head_, i);
    const Tensor out_gradient = tile_of(g.out_gradient, head_, i);
    with_type(out.type, [&]<class Element>(Element) {
      for (int64_t query = 0; query < out.rows; ++query) {
        const Element* dy = out_gradient.row<Element>(query);
        const Element* y = out.row<Element>(query);
        Vector dot = splat(0);
        for_vectors(size_, [&](int64_t c, int64_t n) { dot = hn::MulAdd(load(dy + c, n), load(y + c, n), dot); });
        terms.logsumexp[query] = g.logsumexp.row<float>(first_token_ + i * tiles_.side + query)[head_];
        terms.dots[query] = lane_sum(dot);
      }
    });
    return terms;
  }

  // Tile i of the queries against the key tiles in `seen`.
  void backward_tile(const BackwardScratch& s, const AttentionGradients& g, int64_t i, TileRange seen,
                     bool wants_queries, TileRange wanted_keys) const {
    tiles_.pack(s.q, 0, tile_of(qkv_, head_, i));
    tiles_.pack(s.out_gradient, 0, tile_of(g.out_gradient, head_, i));
    const QueryMasks masks = masks_of(i);
    const QueryTerms terms = terms_of(g, i);
    const auto differentiate = tiles_.type == DType::fp32 ? differentiate_softmax<float> : differentiate_softmax<Bf16>;
    const SoftmaxTiles& t = s.squares;
    for (int64_t j = seen.first; j < seen.end; ++j) {
      const Square square = square_of(i, j);
      tiles_.fill_square(gemm_, square, t.scores, s.k, j, s.q);
      tiles_.fill_square(gemm_, square, t.weight_gradients, s.v, j, s.out_gradient);
      differentiate(t, masks, terms, attention_.scale, square);
      if (wants_queries) tiles_.sum_over_keys(gemm_, square, s.q_sums, t.score_gradients, s.k, j, j > seen.first);
      if (!wanted_keys.contains(j)) continue;
      const bool has_sums = i > std::max(attention_.causal ? j : 0, first_read_);
      tiles_.sum_over_queries(gemm_, square, tiles_.tile(s.k_sums, j), t.score_gradients, s.q, has_sums);
      tiles_.sum_over_queries(gemm_, square, tiles_.tile(s.v_sums, j), t.weights, s.out_gradient, has_sums);
    }
    if (wants_queries) convert_block(tile_of(g.qkv_gradient, head_, i), s.q_sums);
  }

  Gemm& gemm_;
  const Attention& attention_;
  const Tensor& qkv_;
  int64_t head_, k_head_, v_head_;
  int64_t size_;
  int64_t first_token_;
  int64_t length_;
  AttentionTiles tiles_;
  int64_t first_read_;  // the first tile of queries with an output that is read
};

inline int64_t longest_row(const Attention& attention) {
  const std::span<const int32_t> offsets = attention.row_offsets;
  int64_t longest = 0;
  for (size_t row = 1; row < offsets.size(); ++row)
    longest = std::max<int64_t>(longest, offsets[row] - offsets[row - 1]);
  return longest;
}

inline int64_t whole_heads(const Attention& attention) {
  return (std::ssize(attention.row_offsets) - 1) * attention.heads;
}

// Into how many parts each head is cut, for there to be `wanted` tasks.
inline int64_t parts_for(int64_t wanted, const Attention& attention, Arithmetic arithmetic) {
  const int64_t longest = longest_row(attention);
  if (longest == 0) return 1;
  const int64_t tiles = divide_up(longest, AttentionTiles::side_for(arithmetic, longest));
  return std::clamp<int64_t>(divide_up(wanted, whole_heads(attention)), 1, tiles);
}

inline void attend(Workers& workers, Arithmetic arithmetic, const Tensor& out, const Tensor& logsumexp,
                   const Tensor& qkv, const Attention& attention) {
  const int64_t heads = whole_heads(attention);
  const int64_t parts = parts_for(4 * (workers.threads() - 1), attention, arithmetic);
  workers.for_each_with_workspace(workers.workspace(), parts * heads, [&](int64_t task, Worker& worker) {
    const AttentionHead head(worker, arithmetic, attention, qkv, task % heads / attention.heads,
                             task % attention.heads);
    // Later queries see more keys, so they start first.
    head.forward(ForwardScratch(head.tiles()), out, logsumexp, head.share(parts - 1 - task / heads, parts));
  });
}

// A head that is cut has tasks for parts of its keys, and others for parts of its queries. Both kinds find the scores'
// gradient, which makes seven products of five, so heads stay whole unless a third of the threads would be idle.
inline void attend_backward(Workers& workers, Arithmetic arithmetic, const AttentionGradients& gradients,
                            const Tensor& qkv, const Attention& attention) {
  Carver workspace = workers.workspace();
  const Tensor group_sums =
      take_group_sums(workspace, longest_row(attention), attention.head_size(qkv), attention.group);
  const int64_t heads = whole_heads(attention);
  const bool cut = 3 * heads <= 2 * workers.threads();
  const int64_t parts = cut ? parts_for(2 * workers.threads(), attention, arithmetic) : 1;
  Turns turns;
  workers.for_each_with_workspace(workspace, (cut ? 2 : 1) * parts * heads, [&](int64_t task, Worker& worker) {
    turns.run(task, [&](const auto& await_turn) {
      const AttentionHead head(worker, arithmetic, attention, qkv, task % heads / attention.heads,
                               task % attention.heads);
      const BackwardScratch scratch(head.tiles());
      const int64_t part = task / heads;
      const bool of_queries = part >= parts;
      const TileRange share = head.share(of_queries ? 2 * parts - 1 - part : part, parts);
      const TileRange keys = of_queries ? TileRange{} : share;
      head.backward(scratch, gradients, cut && !of_queries ? TileRange{} : share, keys);
      if (attention.group > 1) await_turn();
      head.store_key_gradients(scratch, gradients.qkv_gradient, group_sums, keys);
    });
  });
}

}  // namespace shardwise::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
