// A CPU's int16 products, on the values that could overflow a sum or a scale.
#include <cmath>

#include "runtime/kernels/bench.h"

namespace shardwise {
namespace {

constexpr int64_t lines = 48;
constexpr int64_t stretch = 128;

// The rows of the left factor, or the columns of the right one.
struct Lines {
  explicit Lines(int64_t its_depth) : depth(its_depth), values(lines * depth) {}
  std::span<float> operator[](int64_t line) { return std::span(values).subspan(line * depth, depth); }

  Tensor stored(Bench& bench, bool by_line) {
    std::vector<float> turned(values.size());
    for (int64_t i = 0; i < std::ssize(values); ++i) turned[i % depth * lines + i / depth] = values[i];
    return by_line ? bench.filled(DType::fp32, lines, values) : bench.filled(DType::fp32, depth, turned);
  }

  int64_t depth;
  std::vector<float> values;
};

// The two bits of `layout` say which factors are stored transposed.
Values multiply(Bench& bench, Lines& a, Lines& b, int layout, bool tf32 = true) {
  const MatmulOptions product{.transpose_a = layout % 2 == 1, .transpose_b = layout / 2 % 2 == 1};
  const Tensor left = a.stored(bench, !product.transpose_a);
  const Tensor right = b.stored(bench, product.transpose_b);
  const Tensor out = bench.empty(DType::fp32, lines, lines);
  bench.run([&](Kernels& kernels) {
    kernels.choose({.tf32 = tf32});
    kernels.matmul(out, left, right, product);
  });
  return bench.values(out);
}

// Rounding moves a stretch by at most sqrt(128) / 2 in 32,700. A sum that overflowed would be off by four times the
// product of the two norms.
bool is_within_rounding(double found, std::span<const float> a, std::span<const float> b) {
  double exact = 0;
  double limit = 0;
  for (size_t first = 0; first < a.size(); first += stretch) {
    std::array<double, 2> squares{};
    for (size_t k = first; k < std::min<size_t>(a.size(), first + stretch); ++k) {
      exact += static_cast<double>(a[k]) * b[k];
      squares = {squares[0] + static_cast<double>(a[k]) * a[k], squares[1] + static_cast<double>(b[k]) * b[k]};
    }
    limit += 3.5e-4 * std::sqrt(squares[0] * squares[1]);
  }
  return std::abs(found - exact) <= limit;
}

// Equal values, a few equal ones, one outlier, or noise. Two such lines that are parallel have the largest sum.
void draw_line(std::span<float> line, std::mt19937& random) {
  const uint32_t kind = random() % 4;
  const size_t every = kind == 1 ? 1 + random() % stretch : 1;
  for (size_t k = 0; k < line.size(); ++k) {
    const float noise = std::normal_distribution<float>(0, 0.2F)(random);
    line[k] = kind < 2 ? static_cast<float>(k % every == 0) : noise * (kind == 2 ? 1e-6F : 1);
  }
  if (kind == 2) line[random() % line.size()] = 1;
}

Lines noise(int64_t depth, uint32_t seed) {
  std::mt19937 random(seed);
  Lines drawn(depth);
  for (float& value : drawn.values) value = std::normal_distribution<float>()(random);
  return drawn;
}

}  // namespace

TEST_CASE("no sum of int16 products overflows, whatever the factors' sizes", "[cpu only]") {
  Bench bench(GENERATE(from_range(lesser_cpus())));
  std::mt19937 random(1);
  for (int draw = 0; draw < 48; ++draw) {
    Lines a(33 + static_cast<int64_t>(random() % 300));
    for (int64_t line = 0; line < lines; ++line) draw_line(a[line], random);
    Lines b = a;
    // From 1e-22 to 1e37, with a product that fp32 holds.
    const int exponent = static_cast<int>(random() % 196) - 72;
    const int other = std::clamp(static_cast<int>(random() % 160) - 60 - exponent, -72, 123);
    for (float& value : a.values) value = std::ldexp(value, exponent);
    for (float& value : b.values) value = std::ldexp(draw % 8 < 4 ? value : -value, other);
    CAPTURE(draw, a.depth, exponent, other);
    const Values out = multiply(bench, a, b, draw);
    int wrong = 0;
    for (int64_t i = 0; i < lines * lines; ++i) wrong += is_within_rounding(out[i], a[i / lines], b[i % lines]) ? 0 : 1;
    CHECK(wrong == 0);
  }
}

TEST_CASE("with tf32, zeros, outliers, infinities and NaN reach the results that they reach in fp32", "[cpu only]") {
  Bench bench(GENERATE(from_range(lesser_cpus())));
  const int layout = GENERATE(0, 1, 2, 3);
  Lines a = noise(200, 1);
  Lines b = noise(200, 2);
  const Values usual = multiply(bench, a, b, layout);
  for (Lines* factor : {&a, &b}) {
    std::ranges::fill((*factor)[0], 0);
    (*factor)[1][factor == &a ? 5 : 150] = 3e37F;
    (*factor)[2][7] = INFINITY;
    (*factor)[3][199] = -INFINITY;
    (*factor)[4][130] = NAN;
  }
  const Values exact = multiply(bench, a, b, layout, /*tf32=*/false);
  const Values out = multiply(bench, a, b, layout);
  for (int64_t i = 0; i < lines * lines; ++i) {
    const int64_t row = i / lines;
    const int64_t column = i % lines;
    CAPTURE(row, column, out[i], exact[i]);
    REQUIRE(std::isfinite(out[i]) == std::isfinite(exact[i]));
    if (std::isfinite(exact[i])) REQUIRE(is_within_rounding(out[i], a[row], b[column]));
    if (row > 4 && column > 4) REQUIRE(out[i] == usual[i]);
  }
}

TEST_CASE("tf32 keeps about 11 bits, with the same bits with and without VNNI", "[cpu only]") {
  Lines a = noise(576, 1);
  Lines b = noise(576, 2);
  for (InstructionSet cpu : lesser_cpus()) {
    Bench bench(cpu);
    const Values out = multiply(bench, a, b, 2);
    const double error = scaled_error(out, multiply(bench, a, b, 2, /*tf32=*/false));
    CHECK((error > 10 * tolerance(DType::fp32) && error < tolerance(DType::fp16) / 2));
    cpu.vnni = false;
    Bench without(cpu);
    CHECK((multiply(without, a, b, 2) == out));
  }
}

}  // namespace shardwise
