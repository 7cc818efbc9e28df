// Attention in square tiles. None is touched of which no query sees any key, and memory is linear in a row's length.
// A task is one query head of one row.
#if defined(SHARDWISE_KERNELS_ATTENTION_TOGGLE) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDWISE_KERNELS_ATTENTION_TOGGLE
#undef SHARDWISE_KERNELS_ATTENTION_TOGGLE
#else
#define SHARDWISE_KERNELS_ATTENTION_TOGGLE
#endif

#include "runtime/cpu/kernels/attention_tiles-inl.h"
#include "runtime/cpu/kernels/dropout-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardwise::HWY_NAMESPACE {

// Forward holds one tile of queries' scores against all their keys, so its softmax is the plain one.
struct ForwardScratch {
  explicit ForwardScratch(const AttentionTiles& tiles)
      : q(tiles.take(tiles.type, tiles.side, tiles.width)),
        k_across(tiles.take_across(tiles.count)),
        v(tiles.take(tiles.type, tiles.count * tiles.side, tiles.width)),
        scores(tiles.take(DType::fp32, tiles.side, tiles.count * tiles.side)),
        weights(tiles.take_rounded(scores)),
        out_sums(tiles.take(DType::fp32, tiles.side, tiles.width)),
        sums(tiles.take(DType::fp32, 1, tiles.side)) {}

  Tensor q, k_across, v, scores, weights, out_sums, sums;
};

// Backward takes one tile of keys past all their queries.
struct BackwardScratch {
  BackwardScratch(const AttentionTiles& tiles, int64_t group) {
    const int64_t length = tiles.count * tiles.side;
    for (Tensor* whole : {&q, &out_gradient}) *whole = tiles.take(tiles.type, length, tiles.width);
    q_sums = tiles.take(DType::fp32, length, tiles.width);
    row_terms = tiles.take(DType::fp32, 2, length);
    k = tiles.take(tiles.type, tiles.side, tiles.width);
    for (Tensor* across : {&k_across, &v_across}) *across = tiles.take_across(1);
    for (Tensor* square : {&scores, &weight_gradients}) *square = tiles.take(DType::fp32, tiles.side, tiles.side);
    weights = tiles.take_rounded(scores);
    score_gradients = tiles.take_rounded(weight_gradients);
    for (Tensor* sums : {&k_sums, &v_sums})
      *sums = tiles.take(DType::fp32, group > 1 ? length : tiles.side, tiles.width);
  }

  Tensor q, out_gradient, q_sums;  // [padded length, width]
  Tensor row_terms;                // two numbers per query
  Tensor k, k_across, v_across;
  Tensor scores, weight_gradients, weights, score_gradients;  // [queries, keys]
  Tensor k_sums, v_sums;  // of one tile, or of all while they wait for the other heads of their group
};

// Where the query heads of a group add up their gradients of k | v, one after the other.
inline Tensor take_group_sums(Carver& memory, int64_t longest_row, int64_t head_size, int64_t group) {
  return memory.take(DType::fp32, group > 1 ? longest_row : 0, 2 * head_size);
}

class AttentionHead {
 public:
  AttentionHead(Worker& worker, const Attention& attention, const Tensor& qkv, int64_t task)
      : gemm_(worker.gemm),
        attention_(attention),
        qkv_(qkv),
        head_(task % attention.heads),
        k_head_(attention.heads + head_ / attention.group),
        v_head_(k_head_ + attention.key_heads()),
        size_(attention.head_size(qkv)),
        first_token_(attention.row_offsets[task / attention.heads]),
        length_(attention.row_offsets[task / attention.heads + 1] - first_token_),
        tiles_(worker.memory, Gemm::takes(qkv.type) ? qkv.type : DType::fp32, length_, size_) {}

  const AttentionTiles& tiles() const { return tiles_; }

  void forward(const ForwardScratch& s, const Tensor& out, const Tensor& log_sums) const {
    const int64_t side = tiles_.side;
    AttentionTiles::pack(s.v, part(qkv_, v_head_));
    for (int64_t j = 0; j < tiles_.count; ++j) {
      AttentionTiles::pack(tiles_.across(s.k_across, j), tiles_.tokens(part(qkv_, k_head_), j));
    }
    for (int64_t i = 0; i < tiles_.count; ++i) {
      const Tensor queries = tiles_.tokens(part(qkv_, head_), i);
      AttentionTiles::pack(s.q, queries);
      for (int64_t j = first_key_tile(i); j < end_key_tile(i); ++j) {
        multiply(s.scores.column_range(j * side, side), {s.q}, tiles_.across(s.k_across, j), false);
      }
      with_type(s.weights.type, [&]<class Element>(Element) { find_weights<Element>(s, i, queries.rows, log_sums); });
      for (int64_t j = first_key_tile(i); j < end_key_tile(i); ++j) {
        multiply(s.out_sums, {s.weights.column_range(j * side, side)}, {tiles_.tile(s.v, j)}, j > first_key_tile(i));
      }
      for (int64_t row = 0; row < queries.rows; ++row) {
        float* mixed = s.out_sums.row<float>(row);
        const Vector share = splat(1 / s.sums.row<float>()[row]);
        for_vectors(tiles_.width, [=](int64_t c, int64_t n) { store(load(mixed + c, n) * share, mixed + c, n); });
      }
      convert_block(tiles_.tokens(part(out, head_), i), s.out_sums);
    }
  }

  // With P the softmax and D = rowsum(dO * O): dV = P' dO, dS = P * (dO V' - D), dQ = dS K, dK = dS' Q.
  // In a group, dK and dV are left for add_to_group().
  void backward(const BackwardScratch& s, const Tensor& qkv_gradient, const Tensor& out_gradient, const Tensor& out,
                const Tensor& log_sums) const {
    AttentionTiles::pack(s.q, part(qkv_, head_));
    AttentionTiles::pack(s.out_gradient, part(out_gradient, head_));
    with_type(out.type, [&]<class Element>(Element) { find_row_terms<Element>(s, out_gradient, out, log_sums); });
    const Factor k_across = tiles_.across(s.k_across, 0);
    const Factor v_across = tiles_.across(s.v_across, 0);
    for (int64_t j = 0; j < tiles_.count; ++j) {
      AttentionTiles::pack(s.k, tiles_.tokens(part(qkv_, k_head_), j));
      AttentionTiles::pack(k_across, tiles_.tokens(part(qkv_, k_head_), j));
      AttentionTiles::pack(v_across, tiles_.tokens(part(qkv_, v_head_), j));
      const Tensor k_sums = tiles_.tile(s.k_sums, attention_.group > 1 ? j : 0);
      const Tensor v_sums = tiles_.tile(s.v_sums, attention_.group > 1 ? j : 0);
      const int64_t first = attention_.causal ? j : 0;
      for (int64_t i = first; i < tiles_.count && first_key_tile(i) <= j; ++i) {
        multiply(s.scores, {tiles_.tile(s.q, i)}, k_across, false);
        multiply(s.weight_gradients, {tiles_.tile(s.out_gradient, i)}, v_across, false);
        with_type(s.weights.type, [&]<class Element>(Element) { differentiate_softmax<Element>(s, i, j); });
        multiply(v_sums, {s.weights, true}, {tiles_.tile(s.out_gradient, i)}, i > first);
        multiply(k_sums, {s.score_gradients, true}, {tiles_.tile(s.q, i)}, i > first);
        multiply(tiles_.tile(s.q_sums, i), {s.score_gradients}, {s.k}, j > first_key_tile(i));
      }
      if (attention_.group > 1) continue;
      convert_block(tiles_.tokens(part(qkv_gradient, k_head_), j), k_sums);
      convert_block(tiles_.tokens(part(qkv_gradient, v_head_), j), v_sums);
    }
    convert_block(part(qkv_gradient, head_), s.q_sums);
  }

  void add_to_group(const BackwardScratch& s, const Tensor& qkv_gradient, const Tensor& group_sums) const {
    const int64_t member = head_ % attention_.group;
    const auto add = [&](const Tensor& sums, const Tensor& terms, int64_t head) {
      if (member == 0) return convert_block(sums.row_range(0, length_), terms);
      for (int64_t key = 0; key < length_; ++key) add_row(sums.row<float>(key), terms.row<float>(key), size_);
      if (member + 1 == attention_.group) convert_block(part(qkv_gradient, head), sums);
    };
    add(group_sums.column_range(0, size_), s.k_sums, k_head_);
    add(group_sums.column_range(size_, size_), s.v_sums, v_head_);
  }

 private:
  // This row's tokens and a head's columns. The heads of q, k and v are counted through.
  Tensor part(const Tensor& tensor, int64_t head) const {
    return tensor.row_range(first_token_, length_).column_range(head * size_, size_);
  }
  int64_t first_key_tile(int64_t i) const { return attention_.first_key(i * tiles_.side) / tiles_.side; }
  int64_t end_key_tile(int64_t i) const { return attention_.causal ? i + 1 : tiles_.count; }
  void multiply(const Tensor& out, const Factor& a, const Factor& b, bool accumulate) const {
    tiles_.multiply(gemm_, out, a, b, accumulate);
  }

  // Of a query's scores against `count` keys from `first` on, those that it does not see get a weight of 0.
  void hide_unseen(float* scores, int64_t query, int64_t first, int64_t count) const {
    std::fill_n(scores, std::clamp<int64_t>(attention_.first_key(query) - first, 0, count), -infinity);
    std::fill(scores + std::min(attention_.end_key(query, length_) - first, count), scores + count, -infinity);
  }

  // body(mask), with a mask that costs nothing where nothing is dropped.
  template <class Body>
  HWY_INLINE void with_mask(int64_t query, const Body& body) const {
    if (attention_.dropout.probability == 0 || query >= length_) return body(KeepAll{});
    body(DropoutMask(attention_.dropout, first_token_ + query, head_));
  }

  // The weights are not yet divided by their sum.
  template <class Element>
  void find_weights(const ForwardScratch& s, int64_t i, int64_t queries, const Tensor& log_sums) const {
    const int64_t first = first_key_tile(i) * tiles_.side;
    const int64_t keys = end_key_tile(i) * tiles_.side - first;
    const Vector scale = splat(attention_.scale);
    for (int64_t row = 0, query = i * tiles_.side; row < queries; ++row, ++query) {
      float* scores = s.scores.row<float>(row) + first;
      Element* weights = s.weights.row<Element>(row) + first;
      hide_unseen(scores, query, first, keys);
      const float maximum = largest(scores, keys) * attention_.scale;
      with_mask(query, [&](const auto& mask) {
        const Vector offset = splat(maximum);
        Vector sum = splat(0);
        for (int64_t key = 0; key < keys; key += lanes) {
          const Vector weight = exponential(hn::MulSub(load(scores + key), scale, offset));
          sum += weight;
          store(mask(weight, first + key), weights + key);
        }
        s.sums.row<float>()[row] = lane_sum(sum);
      });
      log_sums.row<float>(first_token_ + query)[head_] = maximum + std::log(s.sums.row<float>()[row]);
    }
  }

  // Padding gets an infinite sum, and so no weights.
  template <class Element>
  void find_row_terms(const BackwardScratch& s, const Tensor& out_gradient, const Tensor& out,
                      const Tensor& log_sums) const {
    std::fill_n(s.row_terms.row<float>(0), s.row_terms.columns, infinity);
    std::fill_n(s.row_terms.row<float>(1), s.row_terms.columns, 0);
    for (int64_t query = 0; query < length_; ++query) {
      const Element* dy = part(out_gradient, head_).row<Element>(query);
      const Element* y = part(out, head_).row<Element>(query);
      Vector dot = splat(0);
      for_vectors(size_, [&](int64_t c, int64_t n) { dot = hn::MulAdd(load(dy + c, n), load(y + c, n), dot); });
      s.row_terms.row<float>(0)[query] = log_sums.row<float>(first_token_ + query)[head_];
      s.row_terms.row<float>(1)[query] = lane_sum(dot);
    }
  }

  template <class Element>
  void differentiate_softmax(const BackwardScratch& s, int64_t i, int64_t j) const {
    const int64_t side = tiles_.side;
    const int64_t first = j * side;
    const bool all_seen = j + 1 < end_key_tile(i) && attention_.first_key((i + 1) * side - 1) <= first;
    const Vector scale = splat(attention_.scale);
    for (int64_t row = 0, query = i * side; row < side; ++row, ++query) {
      float* scores = s.scores.row<float>(row);
      const float* weight_gradients = s.weight_gradients.row<float>(row);
      Element* weights = s.weights.row<Element>(row);
      Element* score_gradients = s.score_gradients.row<Element>(row);
      const Vector log_sum = splat(s.row_terms.row<float>(0)[query]);
      const Vector dot = splat(s.row_terms.row<float>(1)[query]);
      if (!all_seen) hide_unseen(scores, query, first, side);
      with_mask(query, [&](const auto& mask) {
        for (int64_t key = 0; key < side; key += lanes) {
          const Vector weight = exponential(hn::MulSub(load(scores + key), scale, log_sum));
          const Vector kept = mask(weight, first + key);
          store(kept, weights + key);
          store(hn::MulSub(kept, load(weight_gradients + key), weight * dot) * scale, score_gradients + key);
        }
      });
    }
  }

  Gemm& gemm_;
  const Attention& attention_;
  const Tensor& qkv_;
  int64_t head_, k_head_, v_head_;
  int64_t size_;
  int64_t first_token_;
  int64_t length_;
  AttentionTiles tiles_;
};

inline int64_t attention_tasks(const Attention& attention) {
  return (std::ssize(attention.row_offsets) - 1) * attention.heads;
}

inline void attend(Workers& workers, const Tensor& out, const Tensor& log_sums, const Tensor& qkv,
                   const Attention& attention) {
  workers.for_each_with_workspace(workers.workspace(), attention_tasks(attention), [&](int64_t task, Worker& worker) {
    const AttentionHead head(worker, attention, qkv, task);
    head.forward(ForwardScratch(head.tiles()), out, log_sums);
  });
}

inline void attend_backward(Workers& workers, const Tensor& qkv_gradient, const Tensor& out_gradient, const Tensor& out,
                            const Tensor& log_sums, const Tensor& qkv, const Attention& attention) {
  const std::span<const int32_t> offsets = attention.row_offsets;
  int64_t longest = 0;
  for (size_t row = 1; row < offsets.size(); ++row)
    longest = std::max<int64_t>(longest, offsets[row] - offsets[row - 1]);
  Carver workspace = workers.workspace();
  const Tensor group_sums = take_group_sums(workspace, longest, attention.head_size(qkv), attention.group);
  Turns turns;
  workers.for_each_with_workspace(workspace, attention_tasks(attention), [&](int64_t task, Worker& worker) {
    turns.run(task, [&](const auto& await_turn) {
      const AttentionHead head(worker, attention, qkv, task);
      const BackwardScratch scratch(head.tiles(), attention.group);
      head.backward(scratch, qkv_gradient, out_gradient, out, log_sums);
      if (attention.group == 1) return;
      await_turn();
      head.add_to_group(scratch, qkv_gradient, group_sums);
    });
  });
}

}  // namespace shardwise::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
