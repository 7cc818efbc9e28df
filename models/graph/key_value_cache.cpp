#include "models/graph/key_value_cache.h"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "runtime/numerics/elements.h"

namespace shardwise {
namespace {

void attend_one_query(float* out, const float* query, const Tensor& keys, const Tensor& values, float scale) {
  std::vector<float> scores(keys.rows);
  for (int64_t key = 0; key < keys.rows; ++key) {
    scores[key] = scale * std::transform_reduce(query, query + keys.columns, keys.row<float>(key), 0.0F);
  }
  const float largest = std::ranges::max(scores);
  float sum = 0;
  for (float& score : scores) sum += score = std::exp(score - largest);
  std::fill_n(out, values.columns, 0);
  for (int64_t key = 0; key < keys.rows; ++key) {
    const float weight = scores[key] / sum;
    const float* value = values.row<float>(key);
    for (int64_t c = 0; c < values.columns; ++c) out[c] += weight * value[c];
  }
}

}  // namespace

// The prompt goes through the usual kernel. Each later token is a single query, which is too little work for its tiles.
void KeyValueCache::attend(LayerKernels& kernels, const Tensor& out, const Tensor& logsumexp, const Tensor& qkv,
                           const Attention& attention) {
  const int64_t width = qkv.columns - out.columns;
  const int64_t before = std::ssize(entries_) / width;
  entries_.resize((before + qkv.rows) * width);
  const Tensor entries = Tensor::dense(entries_.data(), DType::fp32, before + qkv.rows, width);
  kernels.convert(entries.row_range(before, qkv.rows), qkv.column_range(out.columns, width));
  if (before == 0) return kernels.attend(out, logsumexp, qkv, attention);

  std::vector<float> queries(out.columns);
  std::vector<float> mixed(out.columns);
  const int64_t size = attention.head_size(qkv);
  for (int64_t token = 0; token < qkv.rows; ++token) {
    widen(queries, qkv.row(token), qkv.type);
    const int64_t first = attention.first_key(before + token);
    const Tensor seen = entries.row_range(first, before + token + 1 - first);
    for (int64_t head = 0; head < attention.heads; ++head) {
      const int64_t column = head / attention.group * size;
      attend_one_query(&mixed[head * size], &queries[head * size], seen.column_range(column, size),
                       seen.column_range(width / 2 + column, size), attention.scale);
    }
    narrow(out.row(token), out.type, mixed);
  }
}

}  // namespace shardwise
