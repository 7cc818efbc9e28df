#include <numeric>

#include "runtime/cpu/cpu_device.h"
#include "runtime/kernels/bench.h"

namespace shardwise {
namespace {

RankTotals totals_of(double loss, double squares) {
  RankTotals totals;
  totals.loss.add(loss);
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
    kernels.add_sum(&totals.row<RankTotals>()->loss, values);
    kernels.add_squares(&totals.row<RankTotals>()->squares, values);
  });
  const Values x = bench.values(values);
  const RankTotals result = bench.download<RankTotals>(totals).front();
  CHECK(relative_error(result.loss.value(), std::accumulate(x.begin(), x.end(), 1e25)) < 1e-12);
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

TEST_CASE("the verdict unscales and clips and skips") {
  Bench bench;
  const auto judged = [&](const std::vector<std::pair<double, double>>& sums, const GradientScaling& scaling) {
    std::vector<RankTotals> ranks(sums.size());
    std::ranges::transform(sums, ranks.begin(), [](auto pair) { return totals_of(pair.first, pair.second); });
    const Tensor totals = bench.raw(DType::byte, ranks);
    const Tensor result = bench.empty(DType::byte, 1, sizeof(StepResult));
    bench.run([&](Kernels& kernels) {
      kernels.finalize_step(result.row<StepResult>(), {totals.row<RankTotals>(), ranks.size()}, scaling);
    });
    return bench.download<StepResult>(result).front();
  };
  const StepResult clipped = judged({{1, 900}, {2, 1600}}, {.loss_scale = 10, .clip_norm = 2});
  CHECK(clipped.loss.value() == 3);
  CHECK(clipped.norm == 5);
  CHECK(relative_error(clipped.gradient_factor, 0.04) < 1e-6);
  CHECK(clipped.skip == 0);
  CHECK(judged({{1, 25}}, {.clip_norm = 0}).gradient_factor == 1);
  CHECK(judged({{1, 25}}, {.clip_norm = 6}).gradient_factor == 1);
  CHECK(judged({{1, 25}, {1, NAN}}, {}).skip == 1);
  CHECK(judged({{1, INFINITY}}, {}).skip == 1);
  CHECK(judged({{0, 0}}, {.has_targets = false}).skip == 1);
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
  Values mean = bench.values(slice.first_moment);
  Values square = bench.values(slice.second_moment);
  const Values gradients = bench.values(slice.gradient);
  for (int64_t i = 0; i < length && !skip; ++i) {
    const double decay = i < slice.decayed ? 0.3 : 0;
    const double gradient = gradients[i] / 4 + (decoupled ? 0 : decay * master[i]);
    mean[i] = 0.8 * mean[i] + 0.2 * gradient;
    square[i] = 0.95 * square[i] + 0.05 * gradient * gradient;
    master[i] =
        master[i] * (decoupled ? 1 - 0.1 * decay : 1) - 0.1 * (mean[i] / 0.4) / (std::sqrt(square[i] / 0.2) + 0.01);
  }
  const Tensor result = bench.raw(DType::byte, std::vector{StepResult{.gradient_factor = 0.25, .skip = skip ? 1 : 0}});
  bench.run([&](Kernels& kernels) { kernels.adamw(slice, step, result.row<StepResult>()); });
  bench.check(slice.master, master, skip ? 0 : 2e-7);
  bench.check(slice.first_moment, mean, skip ? 0 : 2e-7);
  bench.check(slice.second_moment, square, skip ? 0 : 2e-7);
  bench.check(slice.weights, master);
}

TEST_CASE("AdamW has the same bits on the device as on the host") {
  const auto updated = [](KernelHarness& harness) {
    constexpr int64_t length = 5003;
    const AdamSlice slice{harness.random(DType::fp32, 1, length),
                          harness.random(DType::fp32, 1, length, 1e-3F),
                          harness.random(DType::fp32, 1, length, 1e-7F, 1e-6F),
                          harness.random(DType::fp32, 1, length, 1e-3F),
                          {},
                          length / 2};
    const Tensor result = harness.raw(DType::byte, std::vector{StepResult{.gradient_factor = 0.3F}});
    harness.run([&](Kernels& kernels) {
      kernels.adamw(slice, {0.3, 0.9, 0.99, 1e-8, 0.1, 0.3, 0.1}, result.row<StepResult>());
    });
    return std::array{harness.values(slice.master), harness.values(slice.first_moment),
                      harness.values(slice.second_moment)};
  };
  Bench bench;
  const auto processor = make_cpu_device(1);
  KernelHarness host(*processor, 0);
  CHECK((updated(bench) == updated(host)));
}

}  // namespace shardwise
