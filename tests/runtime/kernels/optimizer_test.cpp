#include <numeric>

#include "runtime/cpu/cpu_device.h"
#include "runtime/kernels/bench.h"

namespace shardwise {
namespace {

using Totals = WithOneTerm<RankTotals>;
using Result = WithOneTerm<StepResult>;

Totals totals_of(double loss, double squares) {
  Totals totals;
  totals.term.add(loss);
  totals.squares.add(squares);
  return totals;
}

}  // namespace

TEST_CASE("parts are summed in fp32 and in order") {
  const DType type = any_float_type();
  const bool accumulate = GENERATE(false, true);
  constexpr int64_t length = 40'003;
  Bench bench;
  const Tensor parts = bench.random(type, 3, length);
  const Tensor own = bench.random(type, 1, length);
  const Tensor sum = bench.random(DType::fp32, 1, length);
  const Values others = bench.values(parts);
  const Values mine = bench.values(own);
  Values expected = bench.values(sum);
  for (int64_t i = 0; i < length; ++i) {
    const float start = accumulate ? static_cast<float>(expected[i]) : 0;
    expected[i] = start + static_cast<float>(others[i]) + static_cast<float>(mine[i]) +
                  static_cast<float>(others[2 * length + i]);
  }
  bench.run([&](Kernels& kernels) { kernels.sum_parts(sum, parts, own, 1, accumulate); });
  bench.check(sum, expected, 0);
}

TEST_CASE("sums and squares neither overflow nor lose small terms") {
  Bench bench;
  const Tensor values = bench.random(DType::fp32, 1, GENERATE(1, 37, 2'200'001), 1e25F, 1e25F);
  const Tensor totals = bench.raw(DType::byte, std::vector{totals_of(1e25, 1e50)});
  bench.run([&](Kernels& kernels) {
    kernels.add_sum(&totals.row<Totals>()->term, values);
    kernels.add_squares(&totals.row<Totals>()->squares, values);
  });
  const Values x = bench.values(values);
  const Totals result = bench.download<Totals>(totals).front();
  CHECK(relative_error(result.term.value(), std::accumulate(x.begin(), x.end(), 1e25)) < 1e-12);
  CHECK(relative_error(result.squares.value(), std::inner_product(x.begin(), x.end(), x.begin(), 1e50)) < 1e-12);
}

TEST_CASE("squares have the same digits on the device and the host however they are split") {
  const auto digits = [](KernelHarness& harness, int64_t border) {
    const Tensor values = harness.random(DType::fp32, 1, 70'001);
    const Tensor sum = harness.raw(DType::byte, std::vector<ExactSum>(1));
    harness.run([&](Kernels& kernels) {
      kernels.add_squares(sum.row<ExactSum>(), values.column_range(border, values.columns - border));
      kernels.add_squares(sum.row<ExactSum>(), values.column_range(0, border));
    });
    return harness.download<ExactSum>(sum).front().digits;
  };
  Bench bench;
  const auto processor = make_cpu_device(1);
  KernelHarness host(*processor, 0);
  CHECK(digits(bench, 7 * sum_block) == digits(host, 0));
}

TEST_CASE("totals add up exactly, and keep the largest request") {
  Bench bench;
  std::vector parts{totals_of(1e20, 9), totals_of(1, 16), totals_of(-1e20, 0)};
  parts[0].request = 1;
  parts[1].request = 2;
  parts[2].host_squares.add(7);
  const Tensor from = bench.raw(DType::byte, parts);
  const Tensor to = bench.empty(DType::byte, 1, sizeof(Totals));
  bench.run([&](Kernels& kernels) { kernels.add_totals(to, from.reshaped(std::ssize(parts), sizeof(Totals))); });
  const Totals sum = bench.download<Totals>(to).front();
  CHECK(sum.term.value() == 1);
  CHECK(sum.squares.value() + sum.host_squares.value() == 32);
  CHECK(sum.request == 2);
}

TEST_CASE("the verdict unscales and clips and skips") {
  Bench bench;
  const auto judged = [&](const std::vector<std::pair<double, double>>& sums, const GradientScaling& scaling) {
    std::vector<Totals> ranks(sums.size());
    std::ranges::transform(sums, ranks.begin(), [](auto pair) { return totals_of(pair.first, pair.second); });
    const Tensor totals = bench.raw(DType::byte, ranks);
    const Tensor result = bench.empty(DType::byte, 1, sizeof(Result));
    bench.run([&](Kernels& kernels) {
      kernels.finalize_step(result, totals.reshaped(std::ssize(ranks), sizeof(Totals)), scaling);
    });
    return bench.download<Result>(result).front();
  };
  const Result clipped = judged({{1, 900}, {2, 1600}}, {.loss_scale = 10, .clip_norm = 2});
  CHECK(clipped.term.value() == 3);
  CHECK(clipped.norm == 5);
  CHECK(relative_error(clipped.verdict.factor, 0.04) < 1e-6);
  CHECK(clipped.verdict.skip == 0);
  CHECK(judged({{1, 25}}, {.clip_norm = 0}).verdict.factor == 1);
  CHECK(judged({{1, 25}}, {.clip_norm = 6}).verdict.factor == 1);
  CHECK(judged({{1, 25}, {1, NAN}}, {}).verdict.skip == 1);
  CHECK(judged({{1, INFINITY}}, {}).verdict.skip == 1);
  CHECK(judged({{0, 0}}, {.has_targets = false}).verdict.skip == 1);
}

TEST_CASE("AdamW") {
  const DType type = any_float_type();
  const bool decoupled = GENERATE(true, false);
  const bool skip = GENERATE(false, true);
  constexpr int64_t length = 70'001;
  Bench bench;
  const AdamSlice slice{bench.random(DType::fp32, 1, length),
                        bench.random(DType::fp32, 1, length),
                        bench.random(DType::fp32, 1, length, 0.1F, 1),
                        bench.random(DType::fp32, 1, length),
                        bench.empty(type, 1, length),
                        33'333};
  const AdamStep step{0.1, 0.8, 0.95, 0.01, 0.3, 0.4, 0.2, decoupled};
  Values master = bench.values(slice.master);
  Values mean = bench.values(slice.exp_avg);
  Values square = bench.values(slice.exp_avg_sq);
  const Values gradients = bench.values(slice.gradient);
  for (int64_t i = 0; i < length && !skip; ++i) {
    const double decay = i < slice.decayed ? 0.3 : 0;
    const double gradient = gradients[i] / 4 + (decoupled ? 0 : decay * master[i]);
    mean[i] = 0.8 * mean[i] + 0.2 * gradient;
    square[i] = 0.95 * square[i] + 0.05 * gradient * gradient;
    master[i] =
        master[i] * (decoupled ? 1 - 0.1 * decay : 1) - 0.1 * (mean[i] / 0.4) / (std::sqrt(square[i] / 0.2) + 0.01);
  }
  const Tensor result = bench.raw(DType::byte, std::vector{GradientVerdict{.factor = 0.25, .skip = skip ? 1 : 0}});
  bench.run([&](Kernels& kernels) { kernels.adamw(slice, step, result.row<GradientVerdict>()); });
  bench.check(slice.master, master, skip ? 0 : 2e-7);
  bench.check(slice.exp_avg, mean, skip ? 0 : 2e-7);
  bench.check(slice.exp_avg_sq, square, skip ? 0 : 2e-7);
  bench.check(slice.weights, master);
}

TEST_CASE("stochastic rounding takes a neighbour, and is unbiased") {
  constexpr int64_t length = 200'003;
  const float value = GENERATE(1.0F + 0x1p-7F * 0.3F, -3e-20F, 1.0F + 0x1p-7F / 1000, 1.5F);
  Bench bench;
  const Tensor rounded = bench.empty(DType::bf16, 1, length);
  const Tensor values = bench.raw(DType::fp32, std::vector(length, value)).reshaped(1, length);
  bench.run([&](Kernels& kernels) { kernels.round_stochastically(rounded, values, {child_key(1, 1), 77}); });
  const double inner = std::bit_cast<float>(std::bit_cast<uint32_t>(value) & 0xffff0000);
  const double outer = std::bit_cast<float>((std::bit_cast<uint32_t>(value) & 0xffff0000) + 0x10000);
  const Values results = bench.values(rounded);
  const auto outwards = static_cast<double>(std::ranges::count(results, outer));
  CHECK(outwards + static_cast<double>(std::ranges::count(results, inner)) == length);
  const double odds = (value - inner) / (outer - inner);
  CHECK(std::abs(outwards - odds * length) <= 4 * std::sqrt(odds * (1 - odds) * length));
}

TEST_CASE("stochastic rounding neither makes an overflow nor hides one") {
  constexpr float largest = std::numeric_limits<float>::max();
  const std::array kinds{
      largest, -largest, INFINITY, std::bit_cast<float>(0x7f800001), std::bit_cast<float>(0xffffffff), 0.0F};
  std::vector<float> all(600);
  for (size_t index = 0; index < all.size(); ++index) all[index] = kinds.at(index % kinds.size());
  Bench bench;
  const Tensor rounded = bench.empty(DType::bf16, 1, 600);
  const Tensor values = bench.raw(DType::fp32, all).reshaped(1, 600);
  bench.run([&](Kernels& kernels) { kernels.round_stochastically(rounded, values, {child_key(1, 1)}); });
  CHECK(std::ranges::equal(bench.values(rounded), all,
                           [](double ours, float given) { return std::fpclassify(ours) == std::fpclassify(given); }));
}

TEST_CASE("AdamW on state in bf16 stores neighbours of its results in fp32, each with noise of its own") {
  const DType moment_type = GENERATE(DType::fp32, DType::bf16);
  const DType type = any_float_type();
  constexpr int64_t length = 40'001;
  Bench bench;
  const AdamSlice small{bench.random(DType::bf16, 1, length),
                        bench.random(moment_type, 1, length),
                        bench.random(moment_type, 1, length, 0.1F, 1),
                        bench.random(DType::bf16, 1, length),
                        bench.empty(type, 1, length),
                        33'333,
                        {child_key(5, 5), 3}};
  const auto wide = [&] { return bench.empty(DType::fp32, 1, length); };
  const AdamSlice exact{wide(), wide(), wide(), wide(), {}, small.decayed};
  const Tensor result = bench.raw(DType::byte, std::vector{GradientVerdict{.factor = 0.3F}});
  bench.run([&](Kernels& kernels) {
    for (const auto array : {&AdamSlice::master, &AdamSlice::exp_avg, &AdamSlice::exp_avg_sq, &AdamSlice::gradient})
      kernels.convert(exact.*array, small.*array);
    for (const AdamSlice& slice : {small, exact})
      kernels.adamw(slice, {0.1, 0.8, 0.95, 0.01, 0.3, 0.4, 0.2}, result.row<GradientVerdict>());
  });
  // The errors of the sizes, in units of bf16's spacing.
  const auto errors = [&](Tensor AdamSlice::* array) {
    Values all = bench.values(small.*array);
    const Values expected = bench.values(exact.*array);
    for (int64_t i = 0; i < length; ++i)
      all[i] = (std::abs(all[i]) - std::abs(expected[i])) / std::ldexp(1, std::ilogb(expected[i]) - 7);
    return all;
  };
  const std::array all{errors(&AdamSlice::master), errors(&AdamSlice::exp_avg), errors(&AdamSlice::exp_avg_sq)};
  for (size_t one = 0; one < all.size(); ++one) {
    const Values& own = all.at(one);
    CHECK(largest_difference(own, Values(length)) < (one == 0 || moment_type == DType::bf16 ? 1 : 1e-30));
    CHECK(std::abs(std::accumulate(own.begin(), own.end(), 0.0)) < 2 * std::sqrt(length));
    CHECK(std::abs(std::inner_product(own.begin(), own.end(), all.at((one + 1) % 3).begin(), 0.0)) < std::sqrt(length));
  }
  bench.check(small.weights, bench.values(small.master), type == DType::fp16 ? 1e-7 : 0);
}

TEST_CASE("AdamW has the same bits on the device as on the host") {
  const DType type = GENERATE(DType::fp32, DType::bf16);
  const auto updated = [=](KernelHarness& harness) {
    constexpr int64_t length = 5003;
    const AdamSlice slice{harness.random(type, 1, length),
                          harness.random(type, 1, length, 1e-3F),
                          harness.random(type, 1, length, 1e-7F, 1e-6F),
                          harness.random(type, 1, length, 1e-3F),
                          {},
                          length / 2,
                          {child_key(1, 2), int64_t{1} << 33}};
    const Tensor result = harness.raw(DType::byte, std::vector{GradientVerdict{.factor = 0.3F}});
    harness.run([&](Kernels& kernels) {
      kernels.adamw(slice, {0.3, 0.9, 0.99, 1e-8, 0.1, 0.3, 0.1}, result.row<GradientVerdict>());
    });
    return std::array{harness.values(slice.master), harness.values(slice.exp_avg), harness.values(slice.exp_avg_sq)};
  };
  Bench bench;
  const auto processor = make_cpu_device(1);
  KernelHarness host(*processor, 0);
  CHECK((updated(bench) == updated(host)));
}

}  // namespace shardwise
