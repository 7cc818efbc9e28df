// Causal attention in square tiles with a running softmax, as in FlashAttention. No tile above the diagonal is
// touched, nor one before the window, and memory is linear in a row's length. A task is one row's query head, or in
// backward the query heads that share a key head.
#if defined(SHARDWISE_KERNELS_ATTENTION_TOGGLE) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDWISE_KERNELS_ATTENTION_TOGGLE
#undef SHARDWISE_KERNELS_ATTENTION_TOGGLE
#else
#define SHARDWISE_KERNELS_ATTENTION_TOGGLE
#endif

#include "runtime/cpu/kernels/copy-inl.h"
#include "runtime/cpu/kernels/dropout-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardwise::HWY_NAMESPACE {

constexpr int64_t largest_attention_tile = 128;

// Few sizes, so that rows of any length share their primitives.
inline int64_t attention_tile(int64_t length) {
  if (length > 256) return largest_attention_tile;
  return length > 32 ? 64 : 32;
}

// A head's operands, copied together in the type that products take, and padded with zeros to whole tiles.
struct AttentionScratch {
  AttentionScratch(Carver& memory, DType type, int64_t length, int64_t head_size, int64_t group)
      : tile(attention_tile(length)), tiles(divide_up(length, tile)) {
    for (Tensor* operand : {&q, &k, &v, &out_gradient}) *operand = memory.take(type, tiles * tile, head_size);
    q_sums = memory.take(DType::fp32, tiles * tile, head_size);
    row_terms = memory.take(DType::fp32, 2, tiles * tile);
    for (Tensor* square : {&scores, &weight_gradients}) *square = memory.take(DType::fp32, tile, tile);
    for (Tensor* square : {&weights, &score_gradients}) *square = memory.take(type, tile, tile);
    for (Tensor* sums : {&v_sums, &k_sums}) *sums = memory.take(DType::fp32, (group > 1 ? tiles : 1) * tile, head_size);
    out_sums = block(v_sums, 0);
  }
  Tensor block(const Tensor& operand, int64_t index) const { return operand.row_range(index * tile, tile); }

  int64_t tile;
  int64_t tiles;
  Tensor q, k, v, out_gradient, q_sums;                       // [padded length, head size]
  Tensor row_terms;                                           // two numbers per query
  Tensor scores, weight_gradients, weights, score_gradients;  // [queries, keys]
  Tensor v_sums, k_sums;  // of one tile, or of all while further query heads will add to them
  Tensor out_sums;        // [tile, head size]
};

class AttentionHead {
 public:
  AttentionHead(Worker& worker, const Attention& attention, const Tensor& qkv, int64_t row, int64_t head)
      : worker_(worker),
        attention_(attention),
        qkv_(qkv),
        head_(head),
        k_head_(attention.heads + head / attention.group),
        size_(attention.head_size(qkv)),
        first_token_(attention.row_offsets[row]),
        length_(attention.row_offsets[row + 1] - first_token_),
        s_(worker.memory, Gemm::factor_type(qkv.type), length_, size_, attention.group) {
    pack(s_.k, part(qkv, k_head_));
    pack(s_.v, part(qkv, k_head_ + attention.key_heads()));
  }

  void forward(const Tensor& out, const Tensor& log_sums) {
    pack(s_.q, part(qkv_, head_));
    float* maxima = s_.row_terms.row<float>(0);
    float* sums = s_.row_terms.row<float>(1);
    for (int64_t i = 0; i < s_.tiles; ++i) {
      for (int64_t j = first_key_tile(i); j <= i; ++j) {
        find_scores(i, j);
        with_type(s_.weights.type, [&]<class Element>(Element) { advance_softmax<Element>(i, j); });
        worker_.multiply(s_.out_sums, {s_.weights}, {s_.block(s_.v, j)}, j > first_key_tile(i));
      }
      for (int64_t row = 0, query = i * s_.tile; row < rows_in(i); ++row, ++query) {
        scale_row(s_.out_sums.row<float>(row), 1 / sums[query]);
        log_sums.row<float>(first_token_ + query)[head_] = maxima[query] + std::log(sums[query]);
      }
      unpack(part(out, head_), s_.out_sums, i);
    }
  }

  // For this head and the rest of its group.
  // With P the softmax and D = rowsum(dO * O): dV = P' dO, dS = P * (dO V' - D), dQ = dS K, dK = dS' Q.
  void backward(const Tensor& qkv_gradient, const Tensor& out_gradient, const Tensor& out, const Tensor& log_sums) {
    for (int64_t member = 0; member < attention_.group; ++member, ++head_) {
      pack(s_.q, part(qkv_, head_));
      pack(s_.out_gradient, part(out_gradient, head_));
      with_type(out.type, [&]<class Element>(Element) { find_row_terms<Element>(out_gradient, out, log_sums); });
      for (int64_t j = 0; j < s_.tiles; ++j) {
        const Tensor k_sums = s_.block(s_.k_sums, attention_.group > 1 ? j : 0);
        const Tensor v_sums = s_.block(s_.v_sums, attention_.group > 1 ? j : 0);
        for (int64_t i = j; i < s_.tiles && first_key_tile(i) <= j; ++i) {
          find_scores(i, j);
          worker_.multiply(s_.weight_gradients, {s_.block(s_.out_gradient, i)}, {s_.block(s_.v, j), true}, false);
          with_type(s_.weights.type, [&]<class Element>(Element) { differentiate_softmax<Element>(i, j); });
          const bool adds = i > j || member > 0;
          worker_.multiply(v_sums, {s_.weights, true}, {s_.block(s_.out_gradient, i)}, adds);
          worker_.multiply(k_sums, {s_.score_gradients, true}, {s_.block(s_.q, i)}, adds);
          worker_.multiply(s_.block(s_.q_sums, i), {s_.score_gradients}, {s_.block(s_.k, j)}, j > first_key_tile(i));
        }
        unpack(part(qkv_gradient, head_), s_.block(s_.q_sums, j), j);
        if (member + 1 < attention_.group) continue;
        unpack(part(qkv_gradient, k_head_), k_sums, j);
        unpack(part(qkv_gradient, k_head_ + attention_.key_heads()), v_sums, j);
      }
    }
  }

 private:
  // This row's tokens and a head's columns. The heads of q, k and v are counted through.
  Tensor part(const Tensor& tensor, int64_t head) const {
    return tensor.row_range(first_token_, length_).column_range(head * size_, size_);
  }
  int64_t rows_in(int64_t block) const { return std::min(s_.tile, length_ - block * s_.tile); }
  int64_t first_key_tile(int64_t i) const { return attention_.first_key(i * s_.tile) / s_.tile; }
  // How many keys of tile (i, j) lie before the window of its query `row`.
  int64_t forgotten(int64_t i, int64_t j, int64_t row) const {
    return std::clamp<int64_t>(attention_.first_key(i * s_.tile + row) - j * s_.tile, 0, s_.tile);
  }
  // Where the keys of tile (i, j) that its query `row` sees end. Padding sees none.
  int64_t visible(int64_t i, int64_t j, int64_t row) const {
    if (row >= rows_in(i) || forgotten(i, j, row) == s_.tile) return 0;
    return j < i ? s_.tile : row + 1;
  }
  void find_scores(int64_t i, int64_t j) {
    worker_.multiply(s_.scores, {s_.block(s_.q, i)}, {s_.block(s_.k, j), true}, false);
    if (forgotten(i, j, s_.tile - 1) == 0) return;
    for (int64_t row = 0; row < s_.tile; ++row) std::fill_n(s_.scores.row<float>(row), forgotten(i, j, row), -infinity);
  }

  void pack(const Tensor& packed, const Tensor& source) const {
    convert_block(packed.row_range(0, length_), source);
    std::memset(packed.row(length_), 0, packed.row_range(length_, packed.rows - length_).bytes());
  }
  void unpack(const Tensor& target, const Tensor& sums, int64_t block) const {
    convert_block(target.row_range(block * s_.tile, rows_in(block)), sums);
  }
  void scale_row(float* row, float factor) const {
    for_vectors(size_, [=](int64_t c, int64_t n) { store(load(row + c, n) * splat(factor), row + c, n); });
  }
  template <class Element>
  void clear_unseen(Element* row, int64_t seen) const {
    for (int64_t key = round_up(seen, lanes); key < s_.tile; key += lanes) store(splat(0), row + key);
  }

  // Turns a tile's scores into weights against each query's largest score so far, and rescales what came before.
  template <class Element>
  void advance_softmax(int64_t i, int64_t j) const {
    float* maxima = s_.row_terms.row<float>(0) + i * s_.tile;
    float* sums = s_.row_terms.row<float>(1) + i * s_.tile;
    const Vector scale = splat(attention_.scale);
    // A loop of their own lets the rows' maxima overlap in the processor.
    std::array<float, largest_attention_tile> tile_maxima{};
    for (int64_t row = 0; row < rows_in(i); ++row) {
      tile_maxima[row] = largest(s_.scores.row<float>(row), visible(i, j, row)) * attention_.scale;
    }
    for (int64_t row = 0; row < s_.tile; ++row) {
      const int64_t seen = visible(i, j, row);
      const float* scores = s_.scores.row<float>(row);
      Element* weights = s_.weights.row<Element>(row);
      clear_unseen(weights, seen);
      if (seen == 0) continue;
      if (j == attention_.first_key(i * s_.tile + row) / s_.tile) {
        maxima[row] = tile_maxima[row];
        sums[row] = 0;
      } else if (tile_maxima[row] > maxima[row]) {
        const float shrink = hn::GetLane(exponential(splat(maxima[row] - tile_maxima[row])));
        scale_row(s_.out_sums.row<float>(row), shrink);
        sums[row] *= shrink;
        maxima[row] = tile_maxima[row];
      }
      const DropoutMask mask(attention_.dropout, first_token_ + i * s_.tile + row, head_);
      const Vector maximum = splat(maxima[row]);
      const int64_t first_key = j * s_.tile;
      Vector sum = splat(0);
      for_vectors(seen, [=, &sum](int64_t key, int64_t n) {
        const Vector weight = first_lanes(exponential(hn::MulSub(load(scores + key), scale, maximum)), n, 0);
        sum += weight;
        store(mask(weight, first_key + key), weights + key);
      });
      sums[row] += lane_sum(sum);
    }
  }

  template <class Element>
  void find_row_terms(const Tensor& out_gradient, const Tensor& out, const Tensor& log_sums) const {
    for (int64_t query = 0; query < length_; ++query) {
      const Element* dy = part(out_gradient, head_).row<Element>(query);
      const Element* y = part(out, head_).row<Element>(query);
      Vector dot = splat(0);
      for_vectors(size_, [&](int64_t c, int64_t n) { dot = hn::MulAdd(load(dy + c, n), load(y + c, n), dot); });
      s_.row_terms.row<float>(0)[query] = log_sums.row<float>(first_token_ + query)[head_];
      s_.row_terms.row<float>(1)[query] = lane_sum(dot);
    }
  }

  template <class Element>
  void differentiate_softmax(int64_t i, int64_t j) const {
    const Vector scale = splat(attention_.scale);
    for (int64_t row = 0, query = i * s_.tile; row < s_.tile; ++row, ++query) {
      const int64_t seen = visible(i, j, row);
      const float* scores = s_.scores.row<float>(row);
      const float* weight_gradients = s_.weight_gradients.row<float>(row);
      Element* weights = s_.weights.row<Element>(row);
      Element* score_gradients = s_.score_gradients.row<Element>(row);
      clear_unseen(weights, seen);
      clear_unseen(score_gradients, seen);
      if (seen == 0) continue;
      const DropoutMask mask(attention_.dropout, first_token_ + query, head_);
      const Vector log_sum = splat(s_.row_terms.row<float>(0)[query]);
      const Vector dot = splat(s_.row_terms.row<float>(1)[query]);
      const int64_t first_key = j * s_.tile;
      for_vectors(seen, [=](int64_t key, int64_t n) {
        const Vector weight = first_lanes(exponential(hn::MulSub(load(scores + key), scale, log_sum)), n, 0);
        const Vector kept = mask(weight, first_key + key);
        store(kept, weights + key);
        store(hn::MulSub(kept, load(weight_gradients + key), weight * dot) * scale, score_gradients + key);
      });
    }
  }

  Worker& worker_;
  const Attention& attention_;
  const Tensor& qkv_;
  int64_t head_;
  int64_t k_head_;
  int64_t size_;
  int64_t first_token_;
  int64_t length_;
  AttentionScratch s_;
};

// task(head), for every `step`th head of each row.
template <class Task>
void for_attention_heads(Workers& workers, const Attention& attention, const Tensor& qkv, int64_t step,
                         const Task& task) {
  const int64_t rows = std::ssize(attention.row_offsets) - 1;
  const int64_t tasks = attention.heads / step;
  workers.for_each_with_workspace(rows * tasks, [&](int64_t index, Worker& worker) {
    AttentionHead head(worker, attention, qkv, index / tasks, index % tasks * step);
    task(head);
  });
}

}  // namespace shardwise::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
