// Products take different paths by shape and stride, in our kernel and in the libraries, so these are drawn widely.
#include "runtime/kernels/bench.h"
#include "runtime/numerics/random.h"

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

double product_tolerance(DType type, DType out_type, int64_t depth, const MatmulOptions& product,
                         const KernelChoices& choices) {
  if (choices.tf32) return tolerance(DType::fp16) + tolerance(out_type);
  // Where cuBLASLt declines a bias, that and the residual are added, and rounded, before the product.
  const bool rounds_twice = tests_gpu() && product.bias && product.residual;
  const bool on_tensor_cores = tests_gpu() && type != DType::fp32 && !choices.plain_matmul;
  return (rounds_twice ? 2 : 1) * (on_tensor_cores ? gpu_product_tolerance(out_type, depth) : tolerance(out_type));
}

void check_drawn_product(Bench& bench, DType type, int64_t rows, int64_t columns, int64_t depth, uint32_t options,
                         const KernelChoices& choices = {}) {
  CAPTURE(name_of(type), rows, columns, depth, options);
  const auto option = [&](int bit) { return (options >> bit & 1) == 1; };
  MatmulOptions product{option(0), option(1), option(2), option(3) ? bench.random(type, 1, columns) : Tensor{}};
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
  bench.run([&](Kernels& kernels) {
    kernels.choose(choices);
    kernels.matmul(out.tensor, a.tensor, b.tensor, product);
  });
  bench.check(out.whole, out.values, product_tolerance(type, out.whole.type, depth, product, choices));
}

// The three products of a LoRA branch that have a dropout.
void check_dropped_products(DType type, int64_t tokens, int64_t width, int64_t rank, bool adds) {
  CAPTURE(name_of(type), tokens, width, rank, adds);
  constexpr float probability = 0.25F;
  Bench bench;
  const std::vector<uint64_t> keys = noise_keys(tokens);
  const Dropout dropout{probability, 5, bench.raw(DType::uint64, keys)};
  const auto factor = [&](int64_t token, int64_t column) {
    return dropout_keeps(child_key(keys[token], dropout.site), column, probability) ? 1 / (1 - probability) : 0;
  };
  Window x(bench, type, tokens, width, false, 8);
  Window down(bench, type, rank, width, false, 0);
  Window narrow_gradient(bench, type, tokens, rank, false, 0);
  Window down_gradient(bench, DType::fp32, rank, width, false, 0);
  Window earlier(bench, type, tokens, width, false, 0);
  const Tensor narrow = bench.empty(type, tokens, rank);
  const Tensor dx = bench.empty(type, tokens, width);
  const Tensor spare = bench.empty(type, tokens, width);
  bench.run([&](Kernels& kernels) {
    kernels.matmul_with_dropout(narrow, x.tensor, down.tensor, {.transpose_b = true, .scale = 0.3F}, Dropped::a,
                                dropout, spare);
    kernels.matmul_with_dropout(down_gradient.tensor, narrow_gradient.tensor, x.tensor,
                                {.transpose_a = true, .accumulate = adds}, Dropped::b, dropout, spare);
    kernels.matmul_with_dropout(dx, narrow_gradient.tensor, down.tensor, {.residual = adds ? earlier.tensor : Tensor{}},
                                Dropped::product, dropout, {});
  });

  Values expected_narrow(tokens * rank);
  if (!adds) std::ranges::fill(down_gradient.values, 0);
  if (!adds) std::ranges::fill(earlier.values, 0);
  for (int64_t token = 0; token < tokens; ++token) {
    for (int64_t column = 0; column < width; ++column) {
      const double kept = factor(token, column);
      earlier.at(token, column) += kept * dot(narrow_gradient, token, down, column, rank);
      for (int64_t r = 0; r < rank; ++r) {
        expected_narrow[token * rank + r] += 0.3F * kept * x.at(token, column) * down.at(r, column);
        down_gradient.at(r, column) += narrow_gradient.at(token, r) * kept * x.at(token, column);
      }
    }
  }
  // A dropout that takes a pass of its own rounds once more.
  bench.check(narrow, expected_narrow, 2 * tolerance(type));
  bench.check(down_gradient.tensor, down_gradient.values, 2 * tolerance(type));
  bench.check(dx, earlier.values, 2 * tolerance(type));
}

}  // namespace

TEST_CASE("products with a dropout on a factor or on the result") {
  // A GPU fuses all but the last two, whose sizes are odd or too wide.
  const DType type = any_float_type();
  bool adds = false;
  for (const auto [tokens, width, rank] :
       {std::array{1, 8, 8}, {37, 328, 48}, {530, 72, 24}, {33, 64, 64}, {9, 21, 3}, {9, 32, 72}})
    check_dropped_products(type, tokens, width, rank, adds = !adds);
}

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

TEST_CASE("a GPU's plain kernel takes every kind of product") {
  const DType type = any_float_type();
  std::mt19937 random(1);
  const auto size = [&] { return 1 + static_cast<int64_t>(random() % 40); };
  Bench bench;
  for (int draw = 0; draw < 64; ++draw) {
    const std::array shape{size(), size(), size()};
    check_drawn_product(bench, type, shape[0], shape[1], shape[2], random() % 1024, {.plain_matmul = true});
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

TEST_CASE("products of drawn shapes in each of a CPU's arithmetics", "[cpu only]") {
  const InstructionSet cpu = GENERATE(from_range(lesser_cpus()));
  CAPTURE(cpu.name(), cpu.vnni);
  std::mt19937 random(3);
  const auto size = [&](int64_t most) { return 33 + static_cast<int64_t>(random() % most); };
  Bench bench(cpu);
  for (int draw = 0; draw < 60; ++draw) {
    const DType type = std::array{DType::fp32, DType::bf16, DType::fp16}.at(draw % 3);
    // Each of the first draws is more than a tile or a part of the depth holds, in one direction.
    std::array shape{size(40), size(100), size(300)};
    if (draw < 18) shape.at(draw / 6) += 1000;
    if (draw == 18) shape = {33, 33, 16400};  // as deep as a vocabulary
    check_drawn_product(bench, type, shape[0], shape[1], shape[2], random() % 1024,
                        {.tf32 = type != DType::bf16 || !cpu.bf16_matmul});
  }
}

TEST_CASE("a product has the same bits on any number of threads") {
  const DType type = any_float_type();
  const bool transposed = GENERATE(false, true);
  const bool tf32 = GENERATE(false, true) && !tests_gpu();
  const auto on = [&](int threads) {
    Bench bench(threads);
    const Tensor a = transposed ? bench.random(type, 300, 263) : bench.random(type, 263, 300);
    const Tensor b = bench.random(type, 300, 205);
    const Tensor out = bench.random(DType::fp32, 263, 205);
    const MatmulOptions product{.transpose_a = transposed, .accumulate = true, .bias = bench.random(type, 1, 205)};
    bench.run([&](Kernels& kernels) {
      kernels.choose({.tf32 = tf32});
      kernels.matmul(out, a, b, product);
    });
    return bench.values(out);
  };
  const Values alone = on(1);
  for (const int threads : {2, 3, 7}) CHECK((on(threads) == alone));
}

}  // namespace shardwise
