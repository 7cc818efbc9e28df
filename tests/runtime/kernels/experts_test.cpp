#include <numeric>

#include "runtime/kernels/bench.h"

namespace shardwise {
namespace {

Values softmax_of(const Values& logits, int64_t token, int64_t experts) {
  Values probabilities(&logits[token * experts], &logits[token * experts] + experts);
  double sum = 0;
  for (double& value : probabilities) sum += value = std::exp(value);
  for (double& value : probabilities) value /= sum;
  return probabilities;
}

// A routing of `tokens` in two rows.
struct Routed {
  Routed(Bench& bench, DType type, int64_t its_experts, int64_t its_chosen, bool normalized)
      : experts(its_experts),
        chosen(its_chosen),
        logits(bench.random(type, tokens, experts, 2)),
        routes{bench.empty(DType::fp32, tokens, experts), bench.empty(DType::int32, tokens, chosen),
               bench.empty(DType::fp32, tokens, chosen), normalized} {
    bench.run([&](Kernels& kernels) { kernels.experts().route(routes, logits); });
    choices = bench.download<int32_t>(routes.choices);
  }

  Values shares_for(const Values& all_logits) const {
    Values shares;
    for (int64_t token = 0; token < tokens; ++token) {
      const Values probabilities = softmax_of(all_logits, token, experts);
      double total = 0;
      for (int64_t j = 0; j < chosen; ++j) total += probabilities[choices[token * chosen + j]];
      for (int64_t j = 0; j < chosen; ++j)
        shares.push_back(probabilities[choices[token * chosen + j]] / (routes.normalized ? total : 1));
    }
    return shares;
  }
  Values loads_in(size_t row) const {
    Values loads(experts);
    for (int64_t i = rows[row] * chosen; i < rows[row + 1] * chosen; ++i) ++loads[choices[i]];
    return loads;
  }

  static constexpr int64_t tokens = 45;
  static constexpr std::array<int32_t, 3> rows{0, 4, tokens};
  int64_t experts, chosen;
  Tensor logits;
  Routes routes;
  std::vector<int32_t> choices;
};

// As transformers has it for one row: experts x the sum of (choices per token) x (mean probability), over both layers.
double balance_loss(const std::array<Routed, 2>& layers, const std::array<Values, 2>& logits, size_t row) {
  const int64_t experts = layers[0].experts;
  const double routed = 2.0 * (Routed::rows[row + 1] - Routed::rows[row]);
  const std::array loads{layers[0].loads_in(row), layers[1].loads_in(row)};
  double loss = 0;
  for (const Values& of_layer : logits) {
    for (int64_t token = Routed::rows[row]; token < Routed::rows[row + 1]; ++token) {
      const Values probabilities = softmax_of(of_layer, token, experts);
      for (int64_t e = 0; e < experts; ++e) loss += (loads[0][e] + loads[1][e]) / routed * probabilities[e] / routed;
    }
  }
  return loss * static_cast<double>(experts);
}

struct Stack {
  double& at(int64_t row, int64_t column) { return values[row * columns + column]; }

  Values values;
  int64_t columns;
};

}  // namespace

TEST_CASE("a router takes the likeliest experts, and of equal ones the first") {
  const DType type = any_float_type();
  const auto [experts, chosen] = GENERATE(table<int64_t, int64_t>({{1, 1}, {5, 5}, {70, 4}}));
  Bench bench;
  const Routed routed(bench, type, experts, chosen, GENERATE(false, true));
  const Values logits = bench.values(routed.logits);
  for (int64_t token = 0; token < Routed::tokens; ++token) {
    std::vector<int32_t> order(experts);
    std::iota(order.begin(), order.end(), 0);
    std::ranges::sort(order, {}, [&, row = &logits[token * experts]](int32_t e) { return std::pair(-row[e], e); });
    CHECK(std::equal(order.begin(), order.begin() + chosen, &routed.choices[token * chosen]));
  }
  bench.check(routed.routes.shares, routed.shares_for(logits));
}

TEST_CASE("logits that are not finite still give each token different experts") {
  Bench bench;
  const Tensor logits =
      bench.filled(DType::fp32, 3, {NAN, 1, 2, 3, INFINITY, INFINITY, 0, 0, -INFINITY, 0, -INFINITY, -INFINITY});
  const Routes routes{bench.empty(DType::fp32, 3, 4), bench.empty(DType::int32, 3, 4), bench.empty(DType::fp32, 3, 4)};
  bench.run([&](Kernels& kernels) { kernels.experts().route(routes, logits); });
  std::vector<int32_t> choices = bench.download<int32_t>(routes.choices);
  for (auto first = choices.begin(); first != choices.end(); first += 4) std::sort(first, first + 4);
  CHECK(choices == std::vector{0, 1, 2, 3, 0, 1, 2, 3, 0, 1, 2, 3});
  CHECK(std::isnan(bench.values(routes.shares).front()));
}

TEST_CASE("a router's figures, load-balancing loss and gradient are those of their definitions") {
  constexpr int64_t experts = 6;
  constexpr int64_t tokens = Routed::tokens;
  constexpr float weight = 7;
  const bool normalized = GENERATE(false, true);
  const DType type = any_float_type();
  Bench bench;
  const std::array layers{Routed(bench, type, experts, 2, normalized), Routed(bench, type, experts, 2, normalized)};
  const Tensor figures = bench.empty(DType::fp32, 3, tokens);
  const Tensor totals = bench.empty(DType::fp32, tokens, 2 * experts);
  const Tensor positions = bench.positions(Routed::rows);
  const Tensor share_gradient = bench.random(DType::fp32, tokens, 2);
  const Tensor gradient = bench.empty(type, tokens, experts);
  bench.run([&](Kernels& kernels) {
    for (const int64_t layer : {0, 1})
      kernels.experts().tally({Routed::rows, layer, 2, figures, totals}, layers[layer].routes);
    kernels.experts().route_backward(gradient, share_gradient, layers[0].routes, {totals, positions, weight});
  });

  std::array logits{bench.values(layers[0].logits), bench.values(layers[1].logits)};
  Stack expected{Values(3 * tokens), tokens};
  for (const size_t row : {0, 1}) {
    const double length = Routed::rows[row + 1] - Routed::rows[row];
    const Values loads = layers[1].loads_in(row);
    double effective = 1;
    for (const double load : loads) effective *= std::pow(load / (2 * length), -load / (2 * length));
    expected.at(0, Routed::rows[row]) = length / 2 * std::ranges::max(loads) / (2 * length / experts);
    expected.at(1, Routed::rows[row]) = length / 2 * effective / experts;
    expected.at(2, Routed::rows[row]) = balance_loss(layers, logits, row);
  }
  bench.check(figures, expected.values);

  const Values given = bench.values(share_gradient);
  const auto loss_with = [&](size_t index, double change) {
    logits[0][index] += change;
    const Values shares = layers[0].shares_for(logits[0]);
    const double loss = std::inner_product(shares.begin(), shares.end(), given.begin(), 0.0) +
                        weight * (balance_loss(layers, logits, 0) + balance_loss(layers, logits, 1));
    logits[0][index] -= change;
    return loss;
  };
  Values slopes(tokens * experts);
  for (size_t index = 0; index < slopes.size(); ++index)
    slopes[index] = (loss_with(index, 1e-5) - loss_with(index, -1e-5)) / 2e-5;
  bench.check(gradient, slopes);
}

TEST_CASE("choices are sorted by expert and token, and their rows are added up again") {
  constexpr int64_t tokens = 300;
  constexpr int64_t experts = 9;
  constexpr int64_t width = 13;
  const DType type = any_float_type();
  // Expert 8 has every token, and experts 0 and 7 have none.
  std::vector<int32_t> choices;
  for (int32_t token = 0; token < tokens; ++token) choices.insert(choices.end(), {8, 1 + token * token % 6});
  Bench bench;
  const Routes routes{.choices = bench.raw(DType::int32, choices).reshaped(tokens, 2),
                      .shares = bench.random(DType::fp32, tokens, 2)};
  const SortedRoutes sorted{bench.empty(DType::int32, tokens, 2), bench.empty(DType::int32, 2 * tokens, 1),
                            bench.empty(DType::fp32, 2 * tokens, 1), bench.empty(DType::int32, experts + 1, 1)};
  const Tensor rows = bench.random(type, 2 * tokens, width);
  const Tensor residual = bench.random(type, tokens, width);
  const Tensor out = bench.empty(type, tokens, width);
  bench.run([&](Kernels& kernels) {
    kernels.experts().sort(sorted, routes);
    kernels.experts().combine(out, rows, sorted.places, residual);
  });

  std::vector<int32_t> offsets{0};
  std::vector<int32_t> owners;
  Values shares;
  Values sums = bench.values(residual);
  const Values all_shares = bench.values(routes.shares);
  const Values terms = bench.values(rows);
  for (int32_t expert = 0; expert < experts; ++expert) {
    for (int32_t choice = 0; choice < 2 * tokens; ++choice) {
      if (choices[choice] != expert) continue;
      for (int64_t c = 0; c < width; ++c) sums[choice / 2 * width + c] += terms[owners.size() * width + c];
      owners.push_back(choice / 2);
      shares.push_back(all_shares[choice]);
    }
    offsets.push_back(static_cast<int32_t>(owners.size()));
  }
  CHECK(bench.download<int32_t>(sorted.offsets) == offsets);
  CHECK(bench.download<int32_t>(sorted.tokens) == owners);
  bench.check(sorted.shares, shares, 0);
  bench.check(out, sums);
}

TEST_CASE("a grouped matrix multiplication gives each group its own matrix") {
  const DType type = any_float_type();
  // The first two take a GPU's tensor cores. In the last, one group has more rows than its blocks or a CPU's tile.
  const auto [inputs, outputs, most] =
      GENERATE(table<int64_t, int64_t, int32_t>({{72, 136, 70}, {8, 8, 1100}, {5, 67, 9}, {3, 2, 1100}}));
  const bool tf32 = GENERATE(false, true) && !tests_gpu();
  const bool accumulates = inputs % 3 == 0;
  const std::vector<int32_t> starts{0, 0, most, most + 1, most + 1, most + 34};
  const int64_t groups = std::ssize(starts) - 1;
  const int64_t rows = starts.back();
  Bench bench;
  const Tensor offsets = bench.raw(DType::int32, starts);
  const Tensor x = bench.random(type, rows, inputs);
  const Tensor weights = bench.random(type, groups * outputs, inputs);
  const Tensor dy = bench.random(type, rows, outputs);
  const Tensor y = bench.random(type, rows, outputs);
  const Tensor dx = bench.empty(type, rows, inputs);
  const Tensor dw =
      accumulates ? bench.random(DType::fp32, weights.rows, inputs) : bench.empty(DType::fp32, weights.rows, inputs);
  Stack in{bench.values(x), inputs};
  Stack matrices{bench.values(weights), inputs};
  Stack given{bench.values(dy), outputs};
  Stack out{bench.values(y), outputs};
  Stack in_gradient{Values(dx.elements()), inputs};
  Stack weight_gradient{accumulates ? bench.values(dw) : Values(dw.elements()), inputs};
  bench.run([&, each = outputs](Kernels& all) {
    all.choose({.tf32 = tf32});
    ExpertKernels& kernels = all.experts();
    for (const auto& [first, count] : {std::pair<int64_t, int64_t>{0, 2}, {2, 3}}) {  // as for weights in NF4
      kernels.grouped_matmul(y, x, weights.row_range(first * each, count * each), offsets.row_range(first, count + 1),
                             {.transpose_b = true, .residual = y});
    }
    kernels.grouped_matmul(dx, dy, weights, offsets, {.scale = 0.5F});
    kernels.grouped_matmul(dw, dy, x, offsets, {.transpose_a = true, .accumulate = accumulates});
  });
  for (int64_t row = 0; row < rows; ++row) {
    const int64_t group = std::ranges::upper_bound(starts, row) - starts.begin() - 1;
    for (int64_t o = 0; o < outputs; ++o) {
      for (int64_t i = 0; i < inputs; ++i) {
        out.at(row, o) += in.at(row, i) * matrices.at(group * outputs + o, i);
        in_gradient.at(row, i) += 0.5 * given.at(row, o) * matrices.at(group * outputs + o, i);
        weight_gradient.at(group * outputs + o, i) += given.at(row, o) * in.at(row, i);
      }
    }
  }
  const double of_tf32 = tf32 ? tolerance(DType::fp16) : 0;
  bench.check(y, out.values, gpu_product_tolerance(type, inputs) + of_tf32);
  bench.check(dx, in_gradient.values, gpu_product_tolerance(type, outputs) + of_tf32);
  bench.check(dw, weight_gradient.values, gpu_product_tolerance(DType::fp32, most) + of_tf32);
}

TEST_CASE("rows are scaled by their factors") {
  constexpr int64_t rows = 7;
  constexpr int64_t width = 277;
  const DType type = any_float_type();
  Bench bench;
  const Tensor in = bench.random(type, rows, width);
  const Tensor factors = bench.random(DType::fp32, rows, 1);
  const Tensor out_gradient = bench.random(type, rows, width);
  const Tensor out = bench.empty(type, rows, width);
  const Tensor in_gradient = bench.empty(type, rows, width);
  const Tensor factor_gradient = bench.empty(DType::fp32, rows, 1);
  bench.run([&](Kernels& kernels) {
    kernels.experts().scale_rows(out, in, factors);
    kernels.experts().scale_rows_backward(in_gradient, factor_gradient, out_gradient, in, factors);
  });
  Values x = bench.values(in);
  Values dy = bench.values(out_gradient);
  const Values factor = bench.values(factors);
  Values dots(rows);
  for (int64_t i = 0; i < rows * width; ++i) {
    dots[i / width] += x[i] * dy[i];
    x[i] *= factor[i / width];
    dy[i] *= factor[i / width];
  }
  bench.check(out, x);
  bench.check(in_gradient, dy);
  bench.check(factor_gradient, dots);
}

TEST_CASE("a transposition overwrites or adds") {
  const auto [rows, columns] = GENERATE(table<int64_t, int64_t>({{1, 3}, {4, 150}, {131, 66}}));
  const DType type = any_float_type();
  Bench bench;
  const Tensor from = bench.random(type, rows, columns);
  const Tensor to = bench.random(type, columns, rows);
  const bool accumulates = type == DType::fp32 && rows > 1;
  const Values given = bench.values(from);
  Values expected = accumulates ? bench.values(to) : Values(given.size());
  bench.run([&](Kernels& kernels) { kernels.transpose(to, from, accumulates); });
  for (int64_t i = 0; i < rows * columns; ++i) expected[i % columns * rows + i / columns] += given[i];
  bench.check(to, expected, tolerance(DType::fp32));
}

}  // namespace shardwise
