#include "runtime/kernels/bench.h"
#include "runtime/random.h"

namespace shardwise {
namespace {

struct PlainAttention {
  // One query of one head, forward and backward, with its whole row of weights.
  void query(int64_t first, int64_t token, int64_t head) {
    const int64_t width = heads * size;
    const auto at = [&](int64_t t, int64_t section, int64_t c) { return (3 * t + section) * width + head * size + c; };
    const int64_t seen = token - first + 1;
    Values weights(seen);
    Values keeps(seen);
    Values weight_gradients(seen);
    double sum = 0;
    for (int64_t key = 0; key < seen; ++key) {
      double score = 0;
      for (int64_t c = 0; c < size; ++c) score += qkv[at(token, 0, c)] * qkv[at(first + key, 1, c)];
      sum += weights[key] = std::exp(score * scale);
      keeps[key] =
          dropout_keeps(child_key(child_key(keys[token], 2), head), key, probability) ? 1 / (1 - probability) : 0;
    }
    log_sums[token * heads + head] = std::log(sum);
    double mean_gradient = 0;
    for (int64_t key = 0; key < seen; ++key) {
      weights[key] /= sum;
      for (int64_t c = 0, o = token * width + head * size; c < size; ++c, ++o) {
        out[o] += weights[key] * keeps[key] * qkv[at(first + key, 2, c)];
        qkv_gradient[at(first + key, 2, c)] += weights[key] * keeps[key] * out_gradient[o];
        weight_gradients[key] += keeps[key] * out_gradient[o] * qkv[at(first + key, 2, c)];
      }
      mean_gradient += weights[key] * weight_gradients[key];
    }
    for (int64_t key = 0; key < seen; ++key) {
      const double score_gradient = weights[key] * (weight_gradients[key] - mean_gradient) * scale;
      for (int64_t c = 0; c < size; ++c) {
        qkv_gradient[at(token, 0, c)] += score_gradient * qkv[at(first + key, 1, c)];
        qkv_gradient[at(first + key, 1, c)] += score_gradient * qkv[at(token, 0, c)];
      }
    }
  }

  int64_t heads;
  int64_t size;
  float scale;
  float probability;
  std::vector<uint64_t> keys;
  Values qkv;
  Values out_gradient;
  Values out = Values(out_gradient.size());
  Values log_sums = Values(keys.size() * heads);
  Values qkv_gradient = Values(qkv.size());
};

}  // namespace

TEST_CASE("attention over rows of unequal length") {
  const DType type = any_float_type();
  const int64_t size = GENERATE(1, 7, 64);
  const float probability = GENERATE(0.0F, 0.25F);
  CAPTURE(name_of(type), size, probability);
  // Lengths 1, 0, 32, 33, 130 and 300: every tile size, whole and broken.
  const std::vector<int32_t> offsets{0, 1, 1, 33, 66, 196, 496};
  const int64_t tokens = offsets.back();
  constexpr int64_t heads = 2;
  Bench bench;
  const Tensor qkv = bench.random(type, tokens, 3 * heads * size);
  const Tensor out_gradient = bench.random(type, tokens, heads * size);
  const Tensor out = bench.empty(type, tokens, heads * size);
  const Tensor log_sums = bench.empty(DType::fp32, tokens, heads);
  const Tensor qkv_gradient = bench.empty(type, tokens, 3 * heads * size);
  const float scale = 2 / std::sqrt(static_cast<float>(size));
  PlainAttention plain{
      heads, size, scale, probability, noise_keys(tokens), bench.values(qkv), bench.values(out_gradient)};
  for (size_t row = 0; row + 1 < offsets.size(); ++row) {
    for (int64_t task = heads * offsets[row]; task < heads * offsets[row + 1]; ++task)
      plain.query(offsets[row], task / heads, task % heads);
  }

  const Attention attention{offsets, heads, scale, {probability, 2, bench.raw(DType::uint64, plain.keys)}};
  bench.run([&](Kernels& kernels) {
    kernels.attend(out, log_sums, qkv, attention);
    kernels.attend_backward(qkv_gradient, out_gradient, out, log_sums, qkv, attention);
  });
  bench.check(log_sums, plain.log_sums);
  // The weights, and in backward the output and the scores' gradient, are rounded on the way too.
  bench.check(out, plain.out, 2 * tolerance(type));
  bench.check(qkv_gradient, plain.qkv_gradient, 4 * tolerance(type));
}

TEST_CASE("attention's workspace is linear in the length of a row") {
  const auto bytes = [](int64_t length) { return cpu_workspace_bytes({length, 64}, 1); };
  CHECK(bytes(32768) - bytes(16384) == 2 * (bytes(16384) - bytes(8192)));
  CHECK(bytes(8192) < 8192 * 8192 / 4);
}

}  // namespace shardwise
