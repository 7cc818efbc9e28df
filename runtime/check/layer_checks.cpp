// The checks of the kernels that only some models need: those of experts, and those of Gated DeltaNet.
#include <fmt/format.h>

#include "runtime/check/checks.h"

namespace shardwise {
namespace {

// A whole number is scaled, so that one which is off by 1 fails in any type.
std::vector<double> whole_numbers(KernelHarness& harness, const Tensor& tensor) {
  std::vector<double> numbers;
  for (const int32_t number : harness.download<int32_t>(tensor))
    numbers.insert(numbers.end(), {number % 7 + 1., number % 11 + 1.});
  return numbers;
}

Results routing(KernelHarness& harness, DType type) {
  constexpr int64_t experts = 37;
  constexpr int64_t chosen = 3;
  constexpr int64_t columns = 24;
  constexpr int64_t rows = checked_tokens * chosen;
  // A token's logits lie apart, so that no rounding changes its choices.
  std::vector<float> apart(checked_tokens * experts);
  for (int64_t i = 0; i < std::ssize(apart); ++i)
    apart[i] = static_cast<float>(i * (1 + i / experts % 36) % experts) / 8;
  const Tensor logits = harness.filled(type, checked_tokens, apart);
  const Routes routes{harness.empty(DType::fp32, checked_tokens, experts),
                      harness.empty(DType::int32, checked_tokens, chosen),
                      harness.empty(DType::fp32, checked_tokens, chosen), /*normalized=*/true};
  const SortedRoutes sorted{harness.empty(DType::int32, checked_tokens, chosen), harness.empty(DType::int32, rows, 1),
                            harness.empty(DType::fp32, rows, 1), harness.empty(DType::int32, experts + 1, 1)};
  const RouteTally tally{.row_offsets = checked_rows,
                         .figures = harness.empty(DType::fp32, 3, checked_tokens),
                         .totals = harness.random(DType::fp32, checked_tokens, 2 * experts)};
  const BalanceGradient balance{tally.totals, harness.positions(checked_rows), 3};
  const Tensor share_gradient = harness.random(DType::fp32, checked_tokens, chosen);
  const Tensor logit_gradient = harness.empty(type, checked_tokens, experts);
  const Tensor in = harness.random(type, rows, columns);
  const Tensor given = harness.random(type, rows, columns);
  const Tensor scaled = harness.empty(type, rows, columns);
  const Tensor in_gradient = harness.empty(type, rows, columns);
  const Tensor factor_gradient = harness.empty(DType::fp32, rows, 1);
  const Tensor combined = harness.empty(type, checked_tokens, columns);
  harness.run([&](Kernels& all) {
    ExpertKernels& kernels = all.experts();
    kernels.route(routes, logits);
    kernels.tally(tally, routes);
    kernels.route_backward(logit_gradient, share_gradient, routes, balance);
    kernels.sort(sorted, routes);
    kernels.scale_rows(scaled, in, sorted.shares);
    kernels.scale_rows_backward(in_gradient, factor_gradient, given, in, sorted.shares);
    kernels.combine(combined, in, sorted.places, given.row_range(0, checked_tokens));
  });
  Results all = results(
      harness, {routes.probabilities, tally.figures, logit_gradient, scaled, in_gradient, factor_gradient, combined});
  for (const Tensor& numbers : {routes.choices, sorted.tokens, sorted.offsets})
    all.push_back(whole_numbers(harness, numbers));
  return all;
}

// One expert has no rows, and one has more than a tile.
template <int64_t inputs, int64_t outputs>
Results grouped_products(KernelHarness& harness, DType type) {
  constexpr int64_t experts = 3;
  const Tensor offsets = harness.raw(DType::int32, std::vector<int32_t>{0, 5, 5, checked_tokens});
  const Tensor in = harness.random(type, checked_tokens, inputs);
  const Tensor weights = harness.random(type, experts * outputs, inputs);
  const Tensor out_gradient = harness.random(type, checked_tokens, outputs);
  const Tensor out = harness.random(type, checked_tokens, outputs);
  const Tensor in_gradient = harness.empty(type, checked_tokens, inputs);
  const Tensor weight_gradient = harness.empty(DType::fp32, experts * outputs, inputs);
  harness.run([&](Kernels& all) {
    ExpertKernels& kernels = all.experts();
    kernels.grouped_matmul(out, in, weights, offsets, {.transpose_b = true, .residual = out});
    kernels.grouped_matmul(in_gradient, out_gradient, weights, offsets, {.scale = 0.5F});
    kernels.grouped_matmul(weight_gradient, out_gradient, in, offsets, {.transpose_a = true});
  });
  return results(harness, {out, in_gradient, weight_gradient});
}

Results transposition(KernelHarness& harness, DType type) {
  const Tensor from = harness.random(type, 5, checked_tokens);
  const Tensor to = harness.empty(type, checked_tokens, 5);
  const Tensor term = harness.random(DType::fp32, checked_tokens, 5);
  const Tensor sum = harness.random(DType::fp32, 5, checked_tokens);
  harness.run([&](Kernels& kernels) {
    kernels.transpose(to, from, /*accumulate=*/false);
    kernels.transpose(sum, term, /*accumulate=*/true);
  });
  return results(harness, {to, sum});
}

Results convolution(KernelHarness& harness, DType type) {
  constexpr int64_t columns = 44;
  const Tensor positions = harness.positions(checked_rows);
  const Tensor in = harness.random(type, checked_tokens, columns);
  const Tensor taps = harness.random(type, 4, columns);
  const Tensor out_gradient = harness.random(type, checked_tokens, columns);
  const Tensor out = harness.empty(type, checked_tokens, columns);
  const Tensor in_gradient = harness.empty(type, checked_tokens, columns);
  const Tensor tap_gradient = harness.empty(DType::fp32, taps.rows, columns);
  harness.run([&](Kernels& kernels) {
    kernels.delta_net().convolve(out, in, taps, positions, /*backward=*/false);
    kernels.delta_net().convolve(in_gradient, out_gradient, taps, positions, /*backward=*/true);
    kernels.delta_net().tap_gradient(tap_gradient, out_gradient, in, positions);
  });
  Results all = results(harness, {out, in_gradient, tap_gradient});
  std::ranges::move(transposition(harness, type), std::back_inserter(all));
  return all;
}

// The states decay slowly, so that the second chunk of the long row depends on the first.
Results delta_rule(KernelHarness& harness, DType type, int64_t head_size) {
  const DeltaShape shape{.key_heads = 1, .value_heads = 2, .key_size = head_size, .value_size = head_size};
  const DeltaRule rule{.shape = shape,
                       .row_offsets = checked_rows,
                       .qkv = harness.random(type, checked_tokens, 4 * head_size),
                       .gates = harness.random(type, checked_tokens, 4),
                       .a_log = harness.random(type, 1, 2, 0.5F, -4),
                       .dt_bias = harness.random(type, 1, 2),
                       .states = harness.empty(DType::fp32, 2 * head_size, head_size)};
  const Tensor out = harness.empty(type, checked_tokens, 2 * head_size);
  const Tensor out_gradient = harness.random(type, checked_tokens, 2 * head_size);
  const DeltaGradients d{harness.empty(type, checked_tokens, 4 * head_size),
                         harness.empty(type, checked_tokens, 2 * head_size), harness.empty(type, checked_tokens, 4),
                         harness.empty(DType::fp32, checked_tokens, 4)};
  harness.run([&](Kernels& kernels) {
    kernels.delta_net().delta_rule(out, rule, {});
    kernels.delta_net().delta_rule_backward(d, out_gradient, rule);
  });
  return results(harness, {out, rule.states, d.qkv, d.more_qk, d.gates, d.terms});
}

}  // namespace

std::vector<Check> expert_checks() {
  return {{"routing to experts", 2, routing},
          {"the experts' matmul", 2, grouped_products<40, 136>},
          {"the experts' matmul with odd strides", 2, grouped_products<21, 3>},
          {"transposition", 1, transposition}};
}

std::vector<Check> delta_net_checks(int64_t head_size) {
  return {{"DeltaNet's convolution", 2, convolution},
          {fmt::format("the delta rule, heads of {}", head_size), 4,
           [head_size](KernelHarness& harness, DType type) { return delta_rule(harness, type, head_size); }}};
}

}  // namespace shardwise
