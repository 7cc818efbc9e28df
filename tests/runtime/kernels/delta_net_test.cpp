#include <numeric>

#include "runtime/kernels/bench.h"

namespace shardwise {
namespace {

// Rows of one token, of none, of a chunk and a bit, and of exactly two chunks.
constexpr std::array<int32_t, 6> delta_rows{0, 1, 1, 71, 74, 202};
constexpr int64_t delta_tokens = delta_rows.back();

Values unit_vector(const double* first, int64_t size) {
  Values vector(first, first + size);
  const double length = std::sqrt(std::inner_product(first, first + size, first, 1e-6));
  for (double& value : vector) value /= length;
  return vector;
}

// The rule as its definition has it, a token at a time.
struct Recurrence {
  void step(Values& state, double* out, int64_t token, int64_t head) const {
    const double* row = &qkv[token * (2 * shape.key_width() + shape.value_width())];
    const Values q = unit_vector(row + head / shape.group() * shape.key_size, shape.key_size);
    const Values k = unit_vector(row + shape.key_width() + head / shape.group() * shape.key_size, shape.key_size);
    const double* v = row + 2 * shape.key_width() + head * shape.value_size;
    const double beta = 1 / (1 + std::exp(-gates[2 * token * shape.value_heads + head]));
    const double a = gates[(2 * token + 1) * shape.value_heads + head];
    const double kept = std::exp(-std::exp(a_log[head]) * std::log1p(std::exp(a + dt_bias[head])));
    for (int64_t j = 0; j < shape.value_size; ++j) {
      double* column = &state[j * shape.key_size];
      double recalled = 0;
      for (int64_t i = 0; i < shape.key_size; ++i) recalled += (column[i] *= kept) * k[i];
      for (int64_t i = 0; i < shape.key_size; ++i)
        out[j] += (column[i] += k[i] * beta * (v[j] - recalled)) * q[i] / std::sqrt(shape.key_size);
    }
  }

  Values outputs() const {
    Values out(delta_tokens * shape.value_width());
    for (int64_t task = 0; task < (std::ssize(delta_rows) - 1) * shape.value_heads; ++task) {
      const int64_t head = task % shape.value_heads;
      Values state(shape.key_size * shape.value_size);
      for (int64_t token = delta_rows[task / shape.value_heads]; token < delta_rows[task / shape.value_heads + 1];
           ++token)
        step(state, &out[token * shape.value_width() + head * shape.value_size], token, head);
    }
    return out;
  }

  // Of the outputs' dot product with `direction`, by one of the members' values.
  double slope(double& value, const Values& direction) const {
    const auto at = [&, given = value](double change) {
      value = given + change;
      const Values out = outputs();
      value = given;
      return std::inner_product(out.begin(), out.end(), direction.begin(), 0.0);
    };
    return (at(1e-5) - at(-1e-5)) / 2e-5;
  }

  DeltaShape shape;
  Values qkv, gates, a_log, dt_bias;
};

// The first head forgets slowly, and the last at once.
DeltaRule random_rule(Bench& bench, DType type, const DeltaShape& shape) {
  std::vector<float> a_log(shape.value_heads, -1);
  a_log.back() = 3;
  a_log.front() = -5;
  return {shape,
          delta_rows,
          bench.random(type, delta_tokens, 2 * shape.key_width() + shape.value_width(), 1, 0.3F),
          bench.random(type, delta_tokens, 2 * shape.value_heads, 2),
          bench.filled(type, 1, a_log),
          bench.random(type, 1, shape.value_heads),
          bench.empty(DType::fp32, delta_tokens / DeltaShape::chunk * shape.value_heads * shape.key_size,
                      shape.value_size)};
}

}  // namespace

TEST_CASE("the chunked delta rule is the recurrence, and its gradients are the slopes of that") {
  const DType type = any_float_type();
  const DeltaShape shape =
      type == DType::fp32 ? GENERATE(DeltaShape{2, 6, 5, 19}, DeltaShape{1, 1, 33, 3}) : DeltaShape{1, 2, 16, 8};
  Bench bench;
  const DeltaRule rule = random_rule(bench, type, shape);
  const int64_t qk_width = 2 * shape.key_width();
  const Tensor out = bench.empty(type, delta_tokens, shape.value_width());
  const Tensor out_gradient = bench.random(type, delta_tokens, out.columns);
  const DeltaGradients d{bench.empty(type, delta_tokens, rule.qkv.columns),
                         shape.group() > 1 ? bench.empty(type, delta_tokens, (shape.group() - 1) * qk_width) : Tensor{},
                         bench.empty(type, delta_tokens, rule.gates.columns),
                         bench.empty(DType::fp32, delta_tokens, rule.gates.columns)};
  bench.run([&](Kernels& kernels) {
    kernels.delta_net().delta_rule(out, rule, {});
    kernels.delta_net().delta_rule_backward(d, out_gradient, rule);
  });
  Recurrence exact{shape, bench.values(rule.qkv), bench.values(rule.gates), bench.values(rule.a_log),
                   bench.values(rule.dt_bias)};
  bench.check(out, exact.outputs());

  const Values direction = bench.values(out_gradient);
  const auto check_slopes = [&](Values& values, const Values& gradient, double size_of_terms = 0) {
    Values found{size_of_terms};
    Values expected{size_of_terms};
    for (size_t index = 0; index < values.size(); index += values.size() / 90 * 2 + 1) {
      found.push_back(gradient[index]);
      expected.push_back(exact.slope(values[index], direction));
    }
    CHECK(scaled_error(found, expected) < 2 * tolerance(type));
  };
  Values of_qkv = bench.values(d.qkv);
  const Values more = d.more_qk ? bench.values(d.more_qk) : Values{};
  for (size_t i = 0; i < more.size(); ++i) of_qkv[i / d.more_qk.columns * d.qkv.columns + i % qk_width] += more[i];
  check_slopes(exact.qkv, of_qkv);
  check_slopes(exact.gates, bench.values(d.gates));
  const Values terms = bench.values(d.terms);
  std::array sums{Values(shape.value_heads), Values(shape.value_heads)};
  for (size_t i = 0; i < terms.size(); ++i) sums[i / shape.value_heads % 2][i % shape.value_heads] += terms[i];
  // The terms cancel, so their sums are exact only in proportion to the terms.
  const double size_of_terms = std::sqrt(std::inner_product(terms.begin(), terms.end(), terms.begin(), 0.0));
  check_slopes(exact.a_log, sums[0], size_of_terms);
  check_slopes(exact.dt_bias, sums[1], size_of_terms);
}

TEST_CASE("a carried state lets a row go on where it has stopped") {
  const DeltaShape shape{1, 2, 7, 9};
  Bench bench;
  DeltaRule rule = random_rule(bench, DType::fp32, shape);
  const Tensor qkv = rule.qkv;
  const Tensor gates = rule.gates;
  const Tensor whole = bench.empty(DType::fp32, 70, shape.value_width());
  const Tensor in_parts = bench.empty(DType::fp32, 70, shape.value_width());
  const Tensor carried = bench.filled(DType::fp32, 2 * 7, std::vector<float>(2 * 7 * 9));
  const auto run = [&](const Tensor& out, int32_t first, int32_t count, const Tensor& state) {
    const std::array<int32_t, 2> one_row{0, count};
    rule.row_offsets = one_row;
    rule.qkv = qkv.row_range(first, count);
    rule.gates = gates.row_range(first, count);
    bench.run([&](Kernels& kernels) { kernels.delta_net().delta_rule(out.row_range(first, count), rule, state); });
  };
  run(whole, 0, 70, {});
  for (const auto& [first, count] : {std::pair{0, 66}, {66, 1}, {67, 3}}) run(in_parts, first, count, carried);
  bench.check(in_parts, bench.values(whole));
}

TEST_CASE("a short convolution and its gradients stay within each row") {
  const DType type = any_float_type();
  const auto [size, width] = GENERATE(table<int64_t, int64_t>({{1, 8}, {4, 267}, {DeltaNetKernels::most_taps, 3}}));
  Bench bench;
  const Tensor positions = bench.positions(delta_rows);
  const Tensor in = bench.random(type, delta_tokens, width);
  const Tensor taps = bench.random(type, size, width);
  const Tensor out_gradient = bench.random(type, delta_tokens, width);
  const Tensor out = bench.empty(type, delta_tokens, width);
  const Tensor in_gradient = bench.empty(type, delta_tokens, width);
  const Tensor tap_gradient = bench.empty(DType::fp32, size, width);
  bench.run([&](Kernels& kernels) {
    kernels.delta_net().convolve(out, in, taps, positions, /*backward=*/false);
    kernels.delta_net().convolve(in_gradient, out_gradient, taps, positions, /*backward=*/true);
    kernels.delta_net().tap_gradient(tap_gradient, out_gradient, in, positions);
  });
  const Values x = bench.values(in);
  const Values w = bench.values(taps);
  const Values dy = bench.values(out_gradient);
  Values y(x.size());
  Values dx(x.size());
  Values dw(w.size());
  for (int64_t token = 0; token < delta_tokens; ++token) {
    const int64_t start = *(std::ranges::upper_bound(delta_rows, token) - 1);
    for (int64_t source = std::max(start, token - size + 1); source <= token; ++source) {
      for (int64_t c = 0; c < width; ++c) {
        const int64_t tap = (size - 1 - (token - source)) * width + c;
        y[token * width + c] += w[tap] * x[source * width + c];
        dx[source * width + c] += w[tap] * dy[token * width + c];
        dw[tap] += x[source * width + c] * dy[token * width + c];
      }
    }
  }
  bench.check(out, y);
  bench.check(in_gradient, dx);
  bench.check(tap_gradient, dw);
}

}  // namespace shardwise
