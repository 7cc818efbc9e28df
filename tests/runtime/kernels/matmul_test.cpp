// Products take different paths by shape and stride, in our kernel and in the libraries, so these are drawn widely.
#include "runtime/kernels/bench.h"

namespace shardwise {
namespace {

// A matrix that is a window into wider rows, or fills them.
struct Window {
  Window(Bench& bench, DType type, int64_t rows, int64_t columns, bool is_transposed, int64_t margin)
      : whole(is_transposed ? bench.random(type, columns, rows + margin) : bench.random(type, rows, columns + margin)),
        tensor(whole.column_range(0, whole.columns - margin)),
        values(bench.values(whole)),
        transposed(is_transposed) {}
  double& at(int64_t row, int64_t column) {
    return values[transposed ? column * whole.columns + row : row * whole.columns + column];
  }

  Tensor whole;
  Tensor tensor;
  Values values;
  bool transposed;
};

double dot(Window& a, int64_t row, Window& b, int64_t column, int64_t depth) {
  double sum = 0;
  for (int64_t k = 0; k < depth; ++k) sum += a.at(row, k) * b.at(k, column);
  return sum;
}

void check_drawn_product(Bench& bench, DType type, int64_t rows, int64_t columns, int64_t depth, uint32_t options) {
  CAPTURE(name_of(type), rows, columns, depth, options);
  const auto option = [&](int bit) { return (options >> bit & 1) == 1; };
  Product product{option(0), option(1), option(2), option(3) ? bench.random(type, 1, columns) : Tensor{}};
  Window a(bench, type, rows, depth, product.transpose_a, option(4) ? 3 : 0);
  Window b(bench, type, depth, columns, product.transpose_b, option(5) ? 5 : 0);
  Window out(bench, product.accumulate || option(6) ? DType::fp32 : type, rows, columns, false, option(7) ? 7 : 0);
  Window residual(bench, out.tensor.type, rows, columns, false, option(7) ? 7 : 0);
  if (option(8) && !product.accumulate) product.residual = residual.tensor;
  const bool in_place = option(9) && product.residual;
  if (in_place) product.residual = out.tensor;
  if (option(9) && !product.residual && !product.accumulate && !product.bias) product.scale = 0.3F;
  const Values bias = product.bias ? bench.values(product.bias) : Values(columns);
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; ++column) {
      double sum = bias[column] + (product.accumulate ? out.at(row, column) : 0);
      if (product.residual) sum += (in_place ? out : residual).at(row, column);
      out.at(row, column) = product.scale * (sum + dot(a, row, b, column, depth));
    }
  }
  bench.run([&](Kernels& kernels) { kernels.matmul(out.tensor, a.tensor, b.tensor, product); });
  // Where cuBLASLt declines a bias, that and the residual are added, and rounded, before the product.
  const bool rounds_twice = tests_gpu() && product.bias && product.residual;
  bench.check(out.whole, out.values, (rounds_twice ? 2 : 1) * tolerance(out.whole.type));
}

}  // namespace

TEST_CASE("products of drawn shapes and strides") {
  const DType type = any_float_type();
  std::mt19937 random(static_cast<uint32_t>(type));
  const auto size = [&]() -> int64_t {
    constexpr std::array sizes{1, 1, 2, 3, 15, 16, 17, 32, 33, 63, 64, 65, 127};
    return random() % 4 == 0 ? 1 + static_cast<int64_t>(random() % 140) : sizes.at(random() % sizes.size());
  };
  Bench bench;
  for (uint32_t options = 0; options < 512; ++options) {
    const std::array shape{size(), size(), size()};
    check_drawn_product(bench, type, shape[0], shape[1], shape[2], options | (random() % 2) << 9);
  }
}

TEST_CASE("products of several tiles and panels") {
  const DType type = any_float_type();
  Bench bench;
  // Each is just more than a tile or a panel holds. The last has rows that lie a page apart.
  for (const auto [rows, columns, depth] : {std::array{257, 385, 17}, {1033, 2305, 2}, {9, 20, 1025}, {9, 20, 1024}}) {
    for (const uint32_t options : {0b100001000, 0b1100000010, 0b000010101, 0b111000010, 0b010110111})
      check_drawn_product(bench, type, rows, columns, depth, options);
  }
}

TEST_CASE("products whose depth is one short of a whole number of AMX tiles") {
  const DType type = has_bf16() ? DType::bf16 : DType::fp16;
  Bench bench;
  for (const auto [rows, columns, depth] : {std::array{65, 10, 63}, {65, 40, 63}, {250, 300, 959}, {20, 20, 31}}) {
    for (const uint32_t options : {0, 0b1000001000}) check_drawn_product(bench, type, rows, columns, depth, options);
  }
}

TEST_CASE("a product has the same bits on any number of threads") {
  const DType type = any_float_type();
  const bool transposed = GENERATE(false, true);
  const auto on = [&](int threads) {
    Bench bench(threads);
    const Tensor a = transposed ? bench.random(type, 300, 263) : bench.random(type, 263, 300);
    const Tensor b = bench.random(type, 300, 205);
    const Tensor out = bench.random(DType::fp32, 263, 205);
    const Product product{.transpose_a = transposed, .accumulate = true, .bias = bench.random(type, 1, 205)};
    bench.run([&](Kernels& kernels) { kernels.matmul(out, a, b, product); });
    return bench.values(out);
  };
  const Values alone = on(1);
  for (const int threads : {2, 3, 7}) CHECK((on(threads) == alone));
}

}  // namespace shardwise
