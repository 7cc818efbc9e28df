// The softmax of attention and its gradient, for one tile of queries against one tile of keys after another. Scores lie
// as [keys, queries], so each lane belongs to one query and nothing is summed across lanes.
#if defined(SHARDWISE_KERNELS_ATTENTION_SOFTMAX_TOGGLE) == defined(HWY_TARGET_TOGGLE)
#ifdef SHARDWISE_KERNELS_ATTENTION_SOFTMAX_TOGGLE
#undef SHARDWISE_KERNELS_ATTENTION_SOFTMAX_TOGGLE
#else
#define SHARDWISE_KERNELS_ATTENTION_SOFTMAX_TOGGLE
#endif

#include "runtime/cpu/kernels/dropout-inl.h"

HWY_BEFORE_NAMESPACE();
namespace shardwise::HWY_NAMESPACE {

constexpr int64_t most_tile_side = 128;

template <class Number>
using PerQuery = std::array<Number, most_tile_side>;

// One tile of keys against one of queries. A square on a causal diagonal is cut into bands, and a band of keys meets no
// earlier band of queries: nothing is computed or read there. Any other square is a single band.
struct Square {
  int64_t first_query_of(int64_t key) const { return key & -band; }
  int64_t keys_of(int64_t query) const { return (query & -band) + band; }

  int64_t first_key;  // in the row
  int64_t side;
  int64_t band;  // a power of two
};

// Which keys each query of a tile sees, and which of their weights it drops.
class QueryMasks {
 public:
  QueryMasks(const Attention& attention, int64_t first_token, int64_t length, int64_t head, int64_t first_query,
             int64_t side)
      : dropout_(attention.dropout) {
    for (int64_t i = 0, query = first_query; i < side; ++i, ++query) {
      first_keys_[i] = static_cast<int32_t>(attention.first_key(query));
      end_keys_[i] = static_cast<int32_t>(attention.end_key(query, length));
      if (!dropout_.drops() || query >= length) continue;
      const uint64_t key = child_key(DropoutMask::key_of(attention.dropout, first_token + query), head);
      low_keys_[i] = static_cast<uint32_t>(key);
      high_keys_[i] = static_cast<uint32_t>(key >> 32);
    }
  }

  // The scores of keys that a query does not see get a weight of 0.
  void hide_unseen(const Tensor& scores, const Square& square) const {
    if (first_keys_[square.side - 1] <= square.first_key && square.first_key + square.side <= end_keys_[0]) return;
    for (int64_t query = 0; query < square.side; query += lanes) {
      const auto first = hn::LoadU(integers, &first_keys_[query]);
      const auto last = hn::LoadU(integers, &end_keys_[query]) - hn::Set(integers, 1);
      for (int64_t row = 0; row < square.keys_of(query); ++row) {
        const auto key = hn::Set(integers, static_cast<int32_t>(square.first_key + row));
        const auto unseen = hn::RebindMask(floats, hn::Or(hn::Lt(key, first), hn::Gt(key, last)));
        float* place = scores.row<float>(row) + query;
        store(hn::IfThenElse(unseen, splat(-infinity), load(place)), place);
      }
    }
  }

  // body(kept), where kept(weights, key, query) applies the dropout, and costs nothing if there is none.
  template <class Body>
  HWY_INLINE void with_dropout(const Body& body) const {
    if (!dropout_.drops()) return body([](Vector weights, int64_t /*key*/, int64_t /*query*/) { return weights; });
    body([this](Vector weights, int64_t key, int64_t query) {
      const Bits counters = hn::LoadU(words, &low_keys_[query]) + hn::Set(words, static_cast<uint32_t>(key));
      return dropout_(weights, random_words(counters, hn::LoadU(words, &high_keys_[query])));
    });
  }

 private:
  DropoutMask dropout_;
  PerQuery<int32_t> first_keys_{}, end_keys_{};
  PerQuery<uint32_t> low_keys_{}, high_keys_{};  // the halves of each query's random key
};

// The online softmax of FlashAttention: each query's weights are relative to its largest score so far.
class RunningSoftmax {
 public:
  RunningSoftmax(const QueryMasks& masks, float scale) : masks_(masks), scale_(scale) {
    maxima_.fill(std::numeric_limits<float>::lowest());  // finite, since a query may see no key of its first tile
  }

  // Makes the next tile's weights, which are not yet divided by their sum.
  template <class Element>
  HWY_FLATTEN void add(const Tensor& weights, const Tensor& scores, const Square square) {
    masks_.hide_unseen(scores, square);
    const int64_t in_stride = scores.stride;
    const int64_t out_stride = weights.stride;
    for (int64_t query = 0; query < square.side; query += lanes) raise_maxima(scores, query, square.keys_of(query));
    masks_.with_dropout([&](const auto& kept) {
      const Vector scale = splat(scale_);
      for (int64_t query = 0; query < square.side; query += lanes) {
        const int64_t end = square.first_key + square.keys_of(query);
        const float* from = scores.row<float>() + query;
        Element* to = weights.row<Element>() + query;
        const Vector maxima = load(&maxima_[query]);
        Vector sums = splat(0);
#pragma GCC unroll 2
        for (int64_t key = square.first_key; key < end; ++key, from += in_stride, to += out_stride) {
          const Vector whole = exponential(hn::MulSub(load(from), scale, maxima));
          sums += whole;
          store(kept(whole, key, query), to);
        }
        store(hn::MulAdd(load(&sums_[query]), load(&decays_[query]), sums), &sums_[query]);
      }
    });
  }

  // Brings what the earlier tiles' weights made, as [queries, width], to the latest maxima.
  void decay(const Tensor& mixed) const { scale_rows(mixed, decays_); }
  void normalise(const Tensor& mixed) const {
    PerQuery<float> shares{};
    for (int64_t query = 0; query < mixed.rows; query += lanes) store(splat(1) / load(&sums_[query]), &shares[query]);
    scale_rows(mixed, shares);
  }
  float row_logsumexp(int64_t query) const { return maxima_[query] + std::log(sums_[query]); }

 private:
  HWY_INLINE void raise_maxima(const Tensor& scores, int64_t query, int64_t keys) {
    const int64_t stride = scores.stride;
    const float* from = scores.row<float>() + query;
    Vector best = splat(-infinity);
    for (int64_t key = 0; key < keys; key += 4, from += 4 * stride) {
      best = hn::Max(best, hn::Max(hn::Max(load(from), load(from + stride)),
                                   hn::Max(load(from + 2 * stride), load(from + 3 * stride))));
    }
    const Vector before = load(&maxima_[query]);
    const Vector maxima = hn::Max(before, best * splat(scale_));
    store(maxima, &maxima_[query]);
    store(exponential(before - maxima), &decays_[query]);
  }

  static void scale_rows(const Tensor& tensor, const PerQuery<float>& factors) {
    const int64_t columns = tensor.columns;
    const int64_t stride = tensor.stride;
    float* row = tensor.row<float>();
    for (int64_t query = 0, rows = tensor.rows; query < rows; ++query, row += stride) {
      const Vector factor = splat(factors[query]);
      for (int64_t i = 0; i < columns; i += lanes) store(load(row + i) * factor, row + i);
    }
  }

  const QueryMasks& masks_;
  float scale_;
  PerQuery<float> maxima_{}, sums_{}, decays_{};
};

// What the backward pass knows of each query. Padding has an infinite sum, and so no weights.
struct QueryTerms {
  PerQuery<float> logsumexp{};
  PerQuery<float> dots{};  // the dot product of each query's output and its output gradient
};

struct SoftmaxTiles {
  Tensor scores, weight_gradients;  // read
  Tensor weights, score_gradients;  // the results, which may overwrite the inputs above
};

template <class Element>
HWY_FLATTEN void differentiate_softmax(const SoftmaxTiles& t, const QueryMasks& masks, const QueryTerms& terms,
                                       float its_scale, const Square square) {
  masks.hide_unseen(t.scores, square);
  const int64_t in_stride = t.scores.stride;
  const int64_t out_stride = t.weights.stride;
  const float* scores = t.scores.row<float>();
  const float* weight_gradients = t.weight_gradients.row<float>();
  Element* weights = t.weights.row<Element>();
  Element* score_gradients = t.score_gradients.row<Element>();
  masks.with_dropout([&](const auto& kept) {
    const Vector scale = splat(its_scale);
    for (int64_t row = 0; row < square.side; ++row) {
#pragma GCC unroll 2
      for (int64_t query = square.first_query_of(row); query < square.side; query += lanes) {
        const int64_t from = row * in_stride + query;
        const int64_t to = row * out_stride + query;
        const Vector whole = exponential(hn::MulSub(load(scores + from), scale, load(&terms.logsumexp[query])));
        const Vector weight = kept(whole, square.first_key + row, query);
        const Vector gradient = hn::MulSub(weight, load(weight_gradients + from), whole * load(&terms.dots[query]));
        store(weight, weights + to);
        store(gradient * scale, score_gradients + to);
      }
    }
  });
}

}  // namespace shardwise::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

#endif
