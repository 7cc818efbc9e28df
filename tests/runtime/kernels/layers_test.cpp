#include <complex>
#include <numbers>
#include <numeric>

#include "runtime/kernels/bench.h"
#include "runtime/numerics/nf4.h"
#include "runtime/numerics/random.h"

namespace shardwise {
namespace {

double activated(Activation activation, double x) {
  if (activation == Activation::silu) return x / (1 + std::exp(-x));
  if (activation == Activation::relu) return std::max(0.0, x);
  if (activation == Activation::gelu_erf) return x * (1 + std::erf(x / std::numbers::sqrt2)) / 2;
  return x * (1 + std::tanh(std::sqrt(2 / std::numbers::pi) * (x + 0.044715 * x * x * x))) / 2;
}

// Without a bias, the RMS norm.
Values normalised(const Values& x, const Values& weight, const Values& bias, double epsilon) {
  const size_t width = weight.size();
  Values y(x.size());
  for (size_t first = 0; first < x.size(); first += width) {
    double mean = 0;
    double variance = 0;
    for (size_t c = 0; c < bias.size(); ++c) mean += x[first + c] / static_cast<double>(width);
    for (size_t c = 0; c < width; ++c) variance += std::pow(x[first + c] - mean, 2) / static_cast<double>(width);
    for (size_t c = 0; c < width; ++c)
      y[first + c] = (x[first + c] - mean) / std::sqrt(variance + epsilon) * weight[c] + (bias.empty() ? 0 : bias[c]);
  }
  return y;
}

// start + the derivative of `function` by each of `variables`, from central differences.
Values plus_derivative(Values start, Values& variables, const std::function<double()>& function) {
  constexpr double step = 1e-5;
  for (size_t i = 0; i < variables.size(); ++i) {
    const double centre = variables[i];
    variables[i] = centre + step;
    const double above = function();
    variables[i] = centre - step;
    start[i] += (above - function()) / (2 * step);
    variables[i] = centre;
  }
  return start;
}

}  // namespace

TEST_CASE("conversion rounds to nearest even and keeps NaN and infinity") {
  const DType type = any_float_type();
  Bench bench;
  std::vector<float> values{1 + 0x1p-8F, 1 + 0x3p-8F, 1 + 0x1p-11F, 1 + 0x3p-11F, 7e4F, -3.4e38F, 1e-6F, INFINITY};
  for (int i = 0; i < 70'001; ++i) values.push_back(std::sin(static_cast<float>(i)));
  const Tensor from = bench.filled(DType::fp32, 1, values);
  const Tensor to = bench.empty(type, 1, from.columns);
  const Tensor nan = bench.empty(DType::fp32, 1, 3);
  const Tensor converted_nan = bench.random(type, 1, 3);
  bench.run([&](Kernels& kernels) {
    kernels.convert(to, from);
    kernels.convert(converted_nan, nan);
  });
  CHECK((bench.values(to) == bench.values(bench.filled(type, 1, values))));
  CHECK(std::isnan(bench.values(converted_nan)[2]));
}

TEST_CASE("embeddings and column sums") {
  const DType type = any_float_type();
  constexpr int64_t width = 301;
  const std::vector<int32_t> ids{4, 0, 4, 6, 4};
  Bench bench;
  const Tensor table = bench.random(type, 7, width);
  const Tensor out = bench.empty(type, 5, width);
  const Tensor gradient = bench.random(type, 5, width);
  const Tensor table_gradient = bench.random(DType::fp32, 7, width);
  const Tensor sums = bench.random(DType::fp32, 1, width);
  const Values entries = bench.values(table);
  const Values gradients = bench.values(gradient);
  Values twice(gradients.size());
  Values scattered = bench.values(table_gradient);
  Values summed = bench.values(sums);
  for (size_t i = 0; i < gradients.size(); ++i) {
    twice[i] = 2 * entries[ids[i / width] * width + i % width];
    if (ids[i / width] != 6) scattered[ids[i / width] * width + i % width] += gradients[i];
    summed[i % width] += gradients[i];
  }
  const Tensor id_tensor = bench.raw(DType::int32, ids);
  bench.run([&](Kernels& kernels) {
    kernels.embed(out, table, id_tensor, false);
    kernels.embed(out, table, id_tensor, true);
    kernels.embed_backward(table_gradient, id_tensor, gradient, /*skipped=*/6);
    kernels.add_column_sums(sums, gradient);
  });
  bench.check(out, twice);
  bench.check(table_gradient, scattered);
  bench.check(sums, summed);
}

TEST_CASE("the gradient of a table of a few rows, as of BERT's token types") {
  const DType type = any_float_type();
  const int32_t rows = GENERATE(1, 2, 3, 4);
  const int32_t skipped = GENERATE(-1, 1);
  constexpr int64_t width = 21;
  std::vector<int32_t> ids(300);
  for (size_t token = 0; token < ids.size(); ++token) ids[token] = static_cast<int32_t>(token * token / 7 % rows);
  Bench bench;
  const Tensor gradient = bench.random(type, std::ssize(ids), width);
  const Tensor table_gradient = bench.random(DType::fp32, rows, width);
  const Values gradients = bench.values(gradient);
  Values expected = bench.values(table_gradient);
  for (size_t i = 0; i < gradients.size(); ++i) {
    if (ids[i / width] != skipped) expected[ids[i / width] * width + i % width] += gradients[i];
  }
  const Tensor id_tensor = bench.raw(DType::int32, ids);
  bench.run([&](Kernels& kernels) { kernels.embed_backward(table_gradient, id_tensor, gradient, skipped); });
  bench.check(table_gradient, expected);
}

TEST_CASE("layer norm and RMS norm against finite differences") {
  const bool rms = GENERATE(false, true);
  const DType type = any_float_type();
  const int64_t width = GENERATE(5, 32, 261);
  constexpr int64_t tokens = 3;
  constexpr float epsilon = 0.1F;
  Bench bench;
  const Tensor in = bench.random(type, tokens, width, 2, 3);
  const Norm norm{bench.random(type, 1, width), rms ? Tensor{} : bench.random(type, 1, width), !rms};
  const Norm gradients{bench.random(DType::fp32, 1, width), rms ? Tensor{} : bench.random(DType::fp32, 1, width), !rms};
  const Tensor out = bench.empty(type, tokens, width);
  const Tensor statistics = bench.empty(DType::fp32, tokens, 2);
  const Tensor out_gradient = bench.random(type, tokens, width);
  const Tensor residual = bench.random(type, tokens, width);

  Values x = bench.values(in);
  Values weight = bench.values(norm.weight);
  Values bias = bench.values(norm.bias);
  const Values dy = bench.values(out_gradient);
  const auto objective = [&] {
    return std::inner_product(dy.begin(), dy.end(), normalised(x, weight, bias, epsilon).begin(), 0.0);
  };
  const Values dx = plus_derivative(bench.values(residual), x, objective);
  const Values dweight = plus_derivative(bench.values(gradients.weight), weight, objective);
  const Values dbias = plus_derivative(bench.values(gradients.bias), bias, objective);
  const bool one_at_a_time = GENERATE(false, true);  // as where the others are frozen
  bench.run([&](Kernels& kernels) {
    kernels.layer_norm(out, statistics, in, norm, epsilon);
    const auto backward = [&](const Tensor& in_gradient, const Norm& wanted) {
      kernels.layer_norm_backward(in_gradient, wanted, out_gradient, in, statistics, norm.weight, residual);
    };
    if (!one_at_a_time) return backward(residual, gradients);
    backward({}, {.weight = gradients.weight, .centred = !rms});
    backward({}, {.bias = gradients.bias, .centred = !rms});
    backward(residual, {.centred = !rms});
  });
  bench.check(out, normalised(x, weight, bias, epsilon));
  bench.check(residual, dx);
  bench.check(gradients.weight, dweight);
  bench.check(gradients.bias, dbias);
}

TEST_CASE("NF4 blocks become their levels times their scale, rounded once") {
  const DType type = any_float_type();
  const int64_t elements = GENERATE(5, 64, 40'001);
  std::mt19937 random(1);
  std::vector<Nf4Block> blocks(nf4_blocks(elements));
  for (Nf4Block& block : blocks) {
    block.scale = std::uniform_real_distribution<float>(0, 3)(random);
    for (uint8_t& pair : block.codes) pair = random();
  }
  std::vector<float> expected(elements);
  for (int64_t i = 0; i < elements; ++i) {
    const uint8_t pair = blocks[i / 64].codes[i % 64 / 2];
    expected[i] = nf4_levels[i % 2 == 0 ? pair / 16 : pair % 16] * blocks[i / 64].scale;
  }
  Bench bench;
  const Tensor packed = bench.raw(DType::byte, blocks);
  const Tensor out = bench.empty(type, 1, elements);
  bench.run([&](Kernels& kernels) { kernels.dequantize(out, packed); });
  bench.check(out, bench.values(bench.filled(type, 1, expected)), 0);
}

TEST_CASE("activations and their slopes") {
  const DType type = any_float_type();
  const Activation activation =
      GENERATE(Activation::gelu_tanh, Activation::gelu_erf, Activation::relu, Activation::silu);
  Bench bench;
  const Tensor in = bench.random(type, 7, 333, GENERATE(1.0F, 30.0F));
  const Tensor out = bench.empty(type, 7, 333);
  const Tensor rebuilt = bench.empty(type, 7, 333);
  const Tensor gradient = bench.random(type, 7, 333);
  Values expected = bench.values(in);
  Values expected_gradient = bench.values(gradient);
  for (size_t i = 0; i < expected.size(); ++i) {
    expected_gradient[i] *=
        (activated(activation, expected[i] + 1e-6) - activated(activation, expected[i] - 1e-6)) / 2e-6;
    expected[i] = activated(activation, expected[i]);
  }
  bench.run([&](Kernels& kernels) {
    kernels.activate(out, in, activation);
    kernels.activate_backward(gradient, in, activation, rebuilt);
  });
  bench.check(out, expected);
  CHECK(bench.values(rebuilt) == bench.values(out));
  bench.check(gradient, expected_gradient);
}

TEST_CASE("a gate against finite differences") {
  const DType type = any_float_type();
  const int64_t width = GENERATE(5, 40);
  Bench bench;
  const Tensor in = bench.random(type, 3, 2 * width, 3);
  const Tensor out = bench.empty(type, 3, width);
  const Tensor rebuilt = bench.empty(type, 3, width);
  const Tensor out_gradient = bench.random(type, 3, width);
  const Tensor in_gradient = bench.empty(type, 3, 2 * width);
  Values x = bench.values(in);
  const Values dy = bench.values(out_gradient);
  const auto gated = [&] {
    Values y(dy.size());
    for (int64_t i = 0; i < 3 * width; ++i)
      y[i] = activated(Activation::silu, x[i + i / width * width]) * x[i + (i / width + 1) * width];
    return y;
  };
  bench.run([&](Kernels& kernels) {
    kernels.gate(out, in, Activation::silu);
    kernels.gate_backward(in_gradient, out_gradient, in, Activation::silu, rebuilt);
  });
  bench.check(out, gated());
  CHECK(bench.values(rebuilt) == bench.values(out));
  bench.check(in_gradient, plus_derivative(Values(x.size()), x, [&] {
                return std::inner_product(dy.begin(), dy.end(), gated().begin(), 0.0);
              }));
}

TEST_CASE("rope pairs the halves of a head and takes its angles in fp32") {
  const DType type = any_float_type();
  const int64_t half = GENERATE(3, 32);
  const bool backward = GENERATE(false, true);
  const std::vector<int32_t> positions{0, 1, 256, 257, 131'071};
  std::vector<float> frequencies(half);
  for (int64_t j = 0; j < half; ++j) frequencies[j] = std::pow(0.7F, static_cast<float>(j));
  Bench bench;
  const Tensor all = bench.random(type, 5, 6 * 2 * half);  // of which the last head stays
  Values expected = bench.values(all);
  for (int64_t i = 0; i < std::ssize(expected); ++i) {
    if (i % (2 * half) >= half || i % all.columns >= 5 * 2 * half) continue;
    const float angle = static_cast<float>(positions[i / all.columns]) * frequencies[i % (2 * half)];
    const auto turned =
        std::complex(expected[i], expected[i + half]) * std::polar<double>(1, backward ? -angle : angle);
    expected[i] = turned.real();
    expected[i + half] = turned.imag();
  }
  const Rope rope{bench.raw(DType::int32, positions), frequencies};
  const Tensor heads = all.column_range(0, 5 * 2 * half);
  bench.run([&](Kernels& kernels) { kernels.rotate(heads, heads, rope, backward); });
  bench.check(all, expected);
}

TEST_CASE("dropout follows the shared mask and drops its share") {
  const DType type = any_float_type();
  constexpr int64_t tokens = 100;
  constexpr int64_t width = 403;
  Bench bench;
  const std::vector<uint64_t> keys = noise_keys(tokens);
  const Dropout dropout{0.3F, 5, bench.raw(DType::uint64, keys)};
  const Tensor in = bench.random(type, tokens, width);
  const Tensor residual = bench.random(type, tokens, width);
  const Values x = bench.values(in);
  Values expected = bench.values(residual);
  double kept = 0;
  double kept_pairs = 0;
  bool previous = false;
  for (size_t i = 0; i < x.size(); ++i) {
    const bool keeps = dropout_keeps(child_key(keys[i / width], 5), i % width, 0.3F);
    expected[i] += keeps ? x[i] / 0.7 : 0;
    kept += keeps ? 1 : 0;
    kept_pairs += std::exchange(previous, keeps) && keeps ? 1 : 0;
  }
  bench.run([&](Kernels& kernels) { kernels.dropout_add(in, in, residual, dropout); });
  bench.check(in, expected);
  CHECK(std::abs(kept / (tokens * width) - 0.7) < 0.01);
  CHECK(std::abs(kept_pairs / (tokens * width) - 0.49) < 0.01);
}

TEST_CASE("cross-entropy") {
  const DType type = any_float_type();
  const int32_t classes = GENERATE(3, 101, 50257);
  const std::vector<int32_t> targets{classes - 1, no_target, 0};
  Bench bench;
  const Tensor logits = bench.random(DType::fp32, 3, classes, 4, -100);
  const Tensor gradient = bench.empty(type, 3, classes);
  const bool in_place = GENERATE(false, true);
  const Tensor losses = bench.empty(DType::fp32, 3, 1);
  const bool is_weighted = GENERATE(false, true);
  const Values factors = is_weighted ? Values{0.5, 3, -0.25} : Values{1, 1, 1};
  const Tensor token_weights = is_weighted ? bench.raw(DType::fp32, std::vector{0.5F, 3.0F, -0.25F}) : Tensor{};
  const Values x = bench.values(logits);
  Values expected(x.size());
  Values expected_losses(3);
  for (const size_t row : {0, 2}) {
    double sum = 0;
    for (int32_t c = 0; c < classes; ++c) sum += std::exp(x[row * classes + c]);
    for (int32_t c = 0; c < classes; ++c)
      expected[row * classes + c] =
          8 * factors[row] * (std::exp(x[row * classes + c]) / sum - (c == targets[row] ? 1 : 0));
    expected_losses[row] = std::log(sum) - x[row * classes + targets[row]];
  }
  const Tensor target_tensor = bench.raw(DType::int32, targets);
  bench.run([&](Kernels& kernels) {
    kernels.cross_entropy(losses, in_place ? logits.narrowed(type) : gradient, logits, target_tensor, 8, token_weights);
    if (in_place) kernels.convert(gradient, logits.narrowed(type));
  });
  bench.check(losses, expected_losses, 3e-7);
  bench.check(gradient, expected);
}

TEST_CASE("a logit that is not finite shows in the gradient") {
  Bench bench;
  const Tensor logits = bench.filled(DType::fp32, 1, {1, GENERATE(NAN, INFINITY), 2});
  const Tensor losses = bench.empty(DType::fp32, 1, 1);
  const Tensor targets = bench.raw(DType::int32, std::vector{0});
  bench.run([&](Kernels& kernels) { kernels.cross_entropy(losses, logits, logits, targets, 1); });
  CHECK(std::isnan(bench.values(logits)[0]));
}

}  // namespace shardwise
