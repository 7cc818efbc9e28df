// AdamW with its moments in 8 bits, over many steps, against AdamW in double precision.
#include <cmath>
#include <random>

#include "runtime/kernels/bench.h"
#include "runtime/numerics/moment_codes.h"

namespace shardwise {
namespace {

constexpr int64_t coded_length = 4 * moment_block;

struct CodedRun {
  CodedRun() {
    bench.run([&](Kernels& kernels) {
      for (const Tensor& state :
           {slice.master, slice.exp_avg, slice.exp_avg_sq, slice.exp_avg_scales, slice.exp_avg_sq_scales})
        kernels.zero(state);
    });
  }

  // Every step has a rate of 1.
  void step(const std::vector<float>& gradient) {
    ++steps;
    const AdamStep settings{1, 0.9, 0.99, 1e-12, 0, 1 - std::pow(0.9, steps), 1 - std::pow(0.99, steps)};
    slice.gradient = bench.filled(DType::fp32, 1, gradient);
    slice.noise = {child_key(9, steps)};
    bench.run([&](Kernels& kernels) { kernels.adamw(slice, settings, verdict.row<GradientVerdict>()); });
    for (int64_t i = 0; i < coded_length; ++i) {
      means[i] += 0.1 * (gradient[i] - means[i]);
      squares[i] += 0.01 * (static_cast<double>(gradient[i]) * gradient[i] - squares[i]);
      weights[i] -= means[i] / settings.first_correction / (std::sqrt(squares[i] / settings.second_correction) + 1e-12);
    }
  }

  Values stored_squares() {
    const Values scales = bench.values(slice.exp_avg_sq_scales);
    Values all;
    for (const uint8_t code : bench.download<uint8_t>(slice.exp_avg_sq))
      all.push_back(MomentCodes<false>::decode(
          code, MomentCodes<false>::level_of_scale(static_cast<float>(scales[all.size() / moment_block]))));
    return all;
  }

  Bench bench;
  AdamSlice slice{.master = bench.empty(DType::fp32, 1, coded_length),
                  .exp_avg = bench.empty(DType::byte, 1, coded_length),
                  .exp_avg_sq = bench.empty(DType::byte, 1, coded_length),
                  .exp_avg_scales = bench.empty(DType::bf16, 1, coded_length / moment_block),
                  .exp_avg_sq_scales = bench.empty(DType::bf16, 1, coded_length / moment_block)};
  Tensor verdict = bench.raw(DType::byte, std::vector{GradientVerdict{.factor = 1}});
  int steps = 0;
  Values weights = Values(coded_length), means = weights, squares = weights;
};

}  // namespace

TEST_CASE("8-bit moments follow exact ones for gradients of very different sizes within a block") {
  CodedRun run;
  std::mt19937 random(1);
  std::normal_distribution<float> normal(0.5F, 1);
  for (int step = 0; step < 100; ++step) {
    std::vector<float> gradient(coded_length);
    for (int64_t i = 0; i < coded_length; ++i) gradient[i] = std::ldexp(normal(random), static_cast<int>(-10 - i % 9));
    run.step(gradient);
  }
  const Values found = run.bench.values(run.slice.master);
  double ratio = 0;
  for (int64_t i = 0; i < coded_length; ++i) ratio += found[i] / run.weights[i] / coded_length;
  CHECK(std::abs(ratio - 1) < 0.02);
  CHECK(scaled_error(found, run.weights) < 0.25);
}

TEST_CASE("a rare gradient beside huge ones takes no larger step in 8 bits, and its second moment decays") {
  CodedRun run;
  std::vector<float> gradient(coded_length);
  for (int64_t i = 0; i < coded_length; ++i)
    gradient[i] = i % 4 == 0 || i >= moment_block ? 1 : std::ldexp(1.0F, static_cast<int>(-i / 2));
  run.step(gradient);
  for (int step = 0; step < 100; ++step) run.step(std::vector<float>(coded_length));
  const Values found = run.bench.values(run.slice.master);
  for (int64_t i = 0; i < coded_length; ++i) CHECK(std::abs(found[i]) < 1.6 * std::abs(run.weights[i]));
  const Values squares = run.stored_squares();
  double ratio = 0;
  for (int64_t i = moment_block; i < coded_length; ++i)
    ratio += squares[i] / run.squares[i] / (coded_length - moment_block);
  CHECK(std::abs(ratio - 1) < 0.1);
}

}  // namespace shardwise
