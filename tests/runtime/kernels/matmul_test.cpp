// The library behind the products picks among many kernels by shape and stride, so these are drawn widely.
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

void check_product(Bench& bench, DType type, int64_t rows, int64_t columns, int64_t depth, uint32_t options) {
  CAPTURE(name_of(type), rows, columns, depth, options);
  const auto option = [&](int bit) { return (options >> bit & 1) == 1; };
  const Product product{option(0), option(1), option(2), option(3) ? bench.random(type, 1, columns) : Tensor{}};
  Window a(bench, type, rows, depth, product.transpose_a, option(4) ? 3 : 0);
  Window b(bench, type, depth, columns, product.transpose_b, option(5) ? 5 : 0);
  Window out(bench, product.accumulate || option(6) ? DType::fp32 : type, rows, columns, false, option(7) ? 7 : 0);
  const Values bias = product.bias ? bench.values(product.bias) : Values(columns);
  for (int64_t row = 0; row < rows; ++row) {
    for (int64_t column = 0; column < columns; ++column) {
      double sum = bias[column] + (product.accumulate ? out.at(row, column) : 0);
      for (int64_t k = 0; k < depth; ++k) sum += a.at(row, k) * b.at(k, column);
      out.at(row, column) = sum;
    }
  }
  bench.run([&](Kernels& kernels) { kernels.matmul(out.tensor, a.tensor, b.tensor, product); });
  bench.check(out.whole, out.values);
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
  for (uint32_t options = 0; options < 2 * 256; ++options) {
    const std::array shape{size(), size(), size()};
    check_product(bench, type, shape[0], shape[1], shape[2], options % 256);
  }
}

TEST_CASE("products of several tiles and panels") {
  const DType type = any_float_type();
  Bench bench;
  // Each leaves an edge of a single row, column or layer.
  for (const auto [rows, columns, depth] : {std::array{257, 385, 17}, {1025, 2305, 2}, {9, 20, 1025}}) {
    for (const uint32_t options : {0b00001000, 0b00010101, 0b11000010, 0b10110111})
      check_product(bench, type, rows, columns, depth, options);
  }
}

}  // namespace shardwise
