#include "runtime/cuda/blocked_attention.h"

#include <algorithm>

namespace shardwise::cuda {
namespace {

// Some key heads of one row, which go through each matrix multiplication together.
class Heads {
 public:
  Heads(const BlockedAttention& call, const AttentionBlocks& blocks, int64_t row, int64_t first_head)
      : call_(call),
        attention_(call.attention),
        blocks_(blocks),
        size_(attention_.head_size(call.qkv)),
        first_token_(attention_.row_offsets[row]),
        length_(attention_.row_offsets[row + 1] - first_token_),
        first_head_(first_head),
        count_(std::min(blocks.heads, attention_.key_heads() - first_head)) {}

  void forward(const Tensor& out, const Tensor& logsumexp) const {
    for_blocks([&](const ScoreBlock& block) {
      against_keys(blocks_.scores, call_.qkv, block, Section::k);
      softmax(call_.queue, square(blocks_.weights, block), logsumexp, square(blocks_.scores, block), block, attention_);
      mix_keys(out, blocks_.weights, block, Section::v);
    });
  }

  // With P the softmax and D the row terms: dV = P' dO, dS = P * (dO V' - D), dQ = dS K, dK = dS' Q.
  void backward(const Tensor& qkv_gradient, const Tensor& out_gradient, const Tensor& logsumexp,
                const Tensor& row_terms) const {
    for (const Tensor& sums : {blocks_.k_sums, blocks_.v_sums}) fill(call_.queue, sums, 0);
    for_blocks([&](const ScoreBlock& block) {
      against_keys(blocks_.scores, call_.qkv, block, Section::k);
      against_keys(blocks_.weight_gradients, out_gradient, block, Section::v);
      softmax_backward(call_.queue,
                       {square(blocks_.weights, block), square(blocks_.score_gradients, block),
                        square(blocks_.scores, block), square(blocks_.weight_gradients, block), logsumexp, row_terms},
                       block, attention_);
      mix_keys(qkv_gradient, blocks_.score_gradients, block, Section::k);
      add_to_keys(blocks_.k_sums, blocks_.score_gradients, call_.qkv, block);
      add_to_keys(blocks_.v_sums, blocks_.weights, out_gradient, block);
    });
    for (const auto& [section, sums] : {std::pair{Section::k, blocks_.k_sums}, {Section::v, blocks_.v_sums}}) {
      const Tensor target = qkv_gradient.row_range(first_token_, length_).column_range(column(section), count_ * size_);
      convert(call_.queue, target, sums.column_range(0, target.columns));
    }
  }

 private:
  enum class Section : uint8_t { k, v };

  // The query heads that share a key head take turns.
  template <class Body>
  void for_blocks(const Body& body) const {
    for (int64_t member = 0; member < attention_.group; ++member) {
      for (int64_t first = 0; first < length_; first += blocks_.queries) {
        const int64_t queries = std::min(blocks_.queries, length_ - first);
        const int64_t first_key = attention_.first_key(first) / 8 * 8;
        body(ScoreBlock{first_token_, first_head_ * attention_.group + member, count_, first, queries, first_key,
                        attention_.end_key(first + queries - 1, length_)});
      }
    }
  }

  int64_t column(Section section) const {
    return (attention_.heads + (section == Section::v ? attention_.key_heads() : 0) + first_head_) * size_;
  }
  // All heads' part of a buffer, and the first head's of it or of a tensor.
  static Tensor square(const Tensor& buffer, const ScoreBlock& block) {
    return buffer.row_range(0, block.heads * block.queries).column_range(0, block.keys());
  }
  static Tensor first_square(const Tensor& buffer, const ScoreBlock& block) {
    return square(buffer, block).row_range(0, block.queries);
  }
  Tensor queries(const Tensor& tensor, const ScoreBlock& block) const {
    return tensor.row_range(first_token_ + block.first_query, block.queries)
        .column_range(block.first_head * size_, size_);
  }
  Tensor keys(const ScoreBlock& block, Section section) const {
    return call_.qkv.row_range(first_token_ + block.first_key, block.keys()).column_range(column(section), size_);
  }

  void against_keys(const Tensor& buffer, const Tensor& by_query, const ScoreBlock& block, Section section) const {
    call_.matmul.multiply(call_.queue, first_square(buffer, block), queries(by_query, block), keys(block, section),
                          {.transpose_b = true},
                          {count_, block.queries * blocks_.stride, attention_.group * size_, size_});
  }
  void mix_keys(const Tensor& by_query, const Tensor& buffer, const ScoreBlock& block, Section section) const {
    call_.matmul.multiply(call_.queue, queries(by_query, block), first_square(buffer, block), keys(block, section), {},
                          {count_, attention_.group * size_, block.queries * blocks_.stride, size_});
  }
  void add_to_keys(const Tensor& sums, const Tensor& buffer, const Tensor& by_query, const ScoreBlock& block) const {
    call_.matmul.multiply(call_.queue, sums.row_range(block.first_key, block.keys()).column_range(0, size_),
                          first_square(buffer, block), queries(by_query, block),
                          {.transpose_a = true, .accumulate = true},
                          {count_, size_, block.queries * blocks_.stride, attention_.group * size_});
  }

  const BlockedAttention& call_;
  const Attention& attention_;
  const AttentionBlocks& blocks_;
  int64_t size_;
  int64_t first_token_;
  int64_t length_;
  int64_t first_head_;
  int64_t count_;
};

template <class Body>
void for_heads(const BlockedAttention& call, const Body& body) {
  const Attention& attention = call.attention;
  for (int64_t row = 0; row + 1 < std::ssize(attention.row_offsets); ++row) {
    const int64_t length = attention.row_offsets[row + 1] - attention.row_offsets[row];
    if (length == 0) continue;
    Carver memory = call.memory;
    const AttentionBlocks blocks(memory, call.qkv.type, length, attention.key_heads(), attention.head_size(call.qkv));
    for (int64_t first = 0; first < attention.key_heads(); first += blocks.heads) body(Heads(call, blocks, row, first));
  }
}

}  // namespace

void BlockedAttention::forward(const Tensor& out, const Tensor& logsumexp) const {
  for_heads(*this, [&](const Heads& heads) { heads.forward(out, logsumexp); });
}

void BlockedAttention::backward(const Tensor& qkv_gradient, const Tensor& out_gradient, const Tensor& logsumexp,
                                const Tensor& row_terms) const {
  for_heads(*this, [&](const Heads& heads) { heads.backward(qkv_gradient, out_gradient, logsumexp, row_terms); });
}

}  // namespace shardwise::cuda
