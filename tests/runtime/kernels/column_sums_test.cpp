// The kernels that sum their results down the columns on the way. Other tests check the results themselves.
#include "runtime/kernels/bench.h"

namespace shardwise {
namespace {

// Column sums that start from random values, as a gradient that has been added to.
struct Sums {
  Sums(Bench& bench, int64_t columns) : tensor(bench.random(DType::fp32, 1, columns)), start(bench.values(tensor)) {}

  // A GPU sums the terms before it rounds them, so each term may be off by its own rounding.
  void check(Bench& bench, const Values& terms, DType type) const {
    const Values found = bench.values(tensor);
    Values expected = start;
    Values squares(start.size(), 1);
    for (size_t index = 0; index < terms.size(); ++index) {
      expected[index % start.size()] += terms[index];
      squares[index % start.size()] += terms[index] * terms[index];
    }
    const double largest_term = largest_difference(terms, Values(terms.size()));
    CHECK(largest_term > 0.1);
    CHECK(largest_difference(found, expected) <= 3 * tolerance(type) * std::sqrt(std::ranges::max(squares)));
  }

  Tensor tensor;
  Values start;
};

void check_norm(DType type, int64_t tokens, int64_t width, bool rms) {
  CAPTURE(name_of(type), tokens, width, rms);
  Bench bench;
  const Tensor in = bench.random(type, tokens, width, 2, 1);
  const Norm norm{.weight = bench.random(type, 1, width), .centred = !rms};
  const Tensor out = bench.empty(type, tokens, width);
  const Tensor statistics = bench.empty(DType::fp32, tokens, 2);
  const Tensor out_gradient = bench.random(type, tokens, width);
  const Tensor gradient = bench.random(type, tokens, width);  // first the residual's, and then the input's
  const Sums of_weight(bench, width);
  const Sums of_bias(bench, width);
  const Sums of_result(bench, width);
  const Sums of_residual(bench, width);
  const Values residual = bench.values(gradient);
  bench.run([&](Kernels& kernels) {
    kernels.layer_norm(out, statistics, in, norm, 1e-5F);
    kernels.layer_norm_backward(gradient, {of_weight.tensor, rms ? Tensor{} : of_bias.tensor, !rms}, out_gradient, in,
                                statistics, norm.weight, gradient, {of_result.tensor, of_residual.tensor});
  });

  const Values x = bench.values(in);
  const Values dy = bench.values(out_gradient);
  const Values weight = bench.values(norm.weight);
  const Values moments = bench.values(statistics);
  Values weight_terms(x.size());
  Values dx = residual;
  for (int64_t token = 0; token < tokens; ++token) {
    const auto normal = [&](int64_t c) { return (x[token * width + c] - moments[2 * token]) * moments[2 * token + 1]; };
    const auto weighted = [&](int64_t c) { return dy[token * width + c] * weight[c]; };
    double mean = 0;
    double mean_product = 0;
    for (int64_t c = 0; c < width; ++c) {
      mean += rms ? 0 : weighted(c) / static_cast<double>(width);
      mean_product += weighted(c) * normal(c) / static_cast<double>(width);
    }
    for (int64_t c = 0; c < width; ++c) {
      weight_terms[token * width + c] = dy[token * width + c] * normal(c);
      dx[token * width + c] += (weighted(c) - mean - normal(c) * mean_product) * moments[2 * token + 1];
    }
  }
  bench.check(gradient, dx);
  of_weight.check(bench, weight_terms, DType::fp32);
  if (!rms) of_bias.check(bench, dy, DType::fp32);
  of_result.check(bench, dx, type);
  of_residual.check(bench, residual, DType::fp32);
}

void check_attention_sums(DType type, const std::vector<int32_t>& offsets, int64_t size, int64_t heads, int64_t group) {
  CAPTURE(name_of(type), offsets.size(), size, heads, group);
  const int64_t tokens = offsets.back();
  Bench bench;
  const Attention attention{.row_offsets = offsets, .heads = heads, .scale = 0.2F, .group = group};
  const Tensor qkv = bench.random(type, tokens, (heads + 2 * heads / group) * size);
  const Tensor out_gradient = bench.random(type, tokens, heads * size);
  const Tensor out = bench.empty(type, tokens, heads * size);
  const Tensor logsumexp = bench.empty(DType::fp32, tokens, heads);
  const Tensor qkv_gradient = bench.empty(type, tokens, qkv.columns);
  const Sums sums(bench, qkv.columns);
  bench.run([&](Kernels& kernels) {
    kernels.attend(out, logsumexp, qkv, attention);
    kernels.attend_backward(qkv_gradient, out_gradient, out, logsumexp, qkv, attention, sums.tensor);
  });
  sums.check(bench, bench.values(qkv_gradient), type);
}

}  // namespace

TEST_CASE("activations, gates and dropout sum their results down the columns") {
  const DType type = any_float_type();
  const auto [tokens, width] = GENERATE(std::pair<int64_t, int64_t>(1, 5), std::pair<int64_t, int64_t>(333, 267));
  Bench bench;
  const Tensor in = bench.random(type, tokens, 2 * width);
  const Tensor gate_gradient = bench.empty(type, tokens, 2 * width);
  const Tensor gradient = bench.random(type, tokens, width);
  const Tensor dropped = bench.empty(type, tokens, width);
  const Dropout dropout{0.25F, 1, bench.raw(DType::uint64, noise_keys(tokens)), 0.5F};
  const Sums of_gate(bench, 2 * width);
  const Sums of_dropout(bench, width);
  const Sums of_activation(bench, width);
  const Activation silu = Activation::silu;
  bench.run([&](Kernels& kernels) {
    kernels.gate_backward(gate_gradient, gradient, in, silu, {}, of_gate.tensor);
    kernels.dropout_add(dropped, gradient, gradient, dropout, of_dropout.tensor);
    kernels.activate_backward(gradient, in.column_range(0, gradient.columns), silu, {}, of_activation.tensor);
  });
  of_gate.check(bench, bench.values(gate_gradient), type);
  of_dropout.check(bench, bench.values(dropped), type);
  of_activation.check(bench, bench.values(gradient), type);
}

TEST_CASE("a norm's backward pass takes all its sums down the columns, at any width") {
  // On a GPU, these have several rows in a block, several warps in a row, several packs for a thread, and more sums
  // than the shared memory holds.
  const DType type = any_float_type();
  for (const auto [tokens, width] : {std::array{150, 72}, {70, 777}, {35, 4200}, {3, 20'000}})
    check_norm(type, tokens, width, /*rms=*/tokens == 70);
}

TEST_CASE("attention's backward pass sums its result down the columns") {
  const DType type = any_float_type();
  check_attention_sums(type, {0, 70, 140}, 64, 2, 1);
  for (const int64_t size : {12, 40, 80, 128, 160}) check_attention_sums(type, {0, 3, 3, 78}, size, 2, 2);
}

TEST_CASE("attention sums its columns where blocks share keys") {
  check_attention_sums(DType::fp16, {0, 270}, 8, 8, 8);
}

TEST_CASE("attention sums its columns where the sums of its warps would outgrow their memory") {
  // Each empty row counts as many warps as the long one.
  std::vector<int32_t> offsets(3000);
  offsets.push_back(200);
  check_attention_sums(DType::fp16, offsets, 256, 1, 1);
}

}  // namespace shardwise
