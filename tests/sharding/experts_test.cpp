// Experts and DeltaNet under every strategy. e2e/reference_test.cpp holds them against PyTorch.
#include "sharding/trial.h"
#include "support/catch.h"

namespace shardwise {
namespace {

// Its longest rows have two chunks.
Trial hybrid_trial(const Json& changes = Json::object()) { return {tiny_hybrid(3, changes), DeltaShape::chunk + 15}; }

}  // namespace

TEST_CASE("every drawn strategy agrees with the plain run of experts and DeltaNet, tuned or not") {
  const uint32_t seed = GENERATE(range(0, draws(12)));
  std::mt19937 random(seed);
  Trial trial = hybrid_trial({{"output_router_logits", seed % 4 < 3}});
  if (seed % 3 > 0) trial.tune(draw_tuning(*trial.model, random));
  const Result plain = trial.run();
  for (int draw = 0; draw < 4; ++draw) {
    draw_strategy(trial, random);
    INFO("seed " << seed << ": " << trial.describe());
    const Result result = trial.run();
    check_agreement(result, plain);
    CHECK(largest_difference(result.terms, plain.terms) < 2e-5);
    CHECK(result.traffic == forecast(trial.job()).traffic);
  }
}

TEST_CASE("reproducible runs of experts and DeltaNet have the same bits under every strategy") {
  const uint32_t seed = GENERATE(range(0, draws(6)));
  std::mt19937 random(seed);
  Trial trial = hybrid_trial();
  if (seed % 2 == 1) trial.tune(draw_tuning(*trial.model, random));
  trial.strategy.precision.type = trial.strategy.precision.communication_type =
      std::array{DType::fp32, DType::bf16, DType::fp16}.at(seed % 3);
  trial.settings.loss_scaling = {.initial = 64};
  trial.strategy.reproducible = true;
  const int64_t tile = trial.strategy.tile_tokens = seed % 4 < 2 ? 0 : 7;
  const Result expected = trial.on(1, 0, 1).run();
  REQUIRE(std::ranges::count(expected.skipped, true) == 0);
  for (int draw = 0; draw < 3; ++draw) {
    draw_strategy(trial, random);
    trial.strategy.tile_tokens = tile;
    trial.on(trial.ranks, trial.strategy.stage, 1);
    INFO("seed " << seed << ": " << trial.describe());
    CHECK(trial.run().same_bits(expected));
  }
}

TEST_CASE("a rank trains like any other when its experts get all tokens, or none") {
  Trial trial = hybrid_trial();
  const auto rows = std::make_shared<TokenRows>(24, 20, 1);
  for (size_t row = 0; row < rows->ids.size(); row += 2) rows->ids[row] = rows->targets[row] = {7};
  trial.samples = rows;
  // Routers of zeros send every token to the first two experts, until they have learnt.
  const bool is_flat = GENERATE(false, true);
  trial.source = [&, fresh = trial.source](int index, int64_t first, std::span<float> values) {
    fresh(index, first, values);
    if (is_flat && trial.model->parameters[index].name.ends_with("mlp.gate.weight")) std::ranges::fill(values, 0);
  };
  const Result plain = trial.run();
  check_agreement(trial.on(2, 3, 1).run(), plain);
  if (!is_flat) return;
  const std::vector<double> first_terms(plain.terms.begin() + 1, plain.terms.begin() + 4);
  CHECK(largest_difference(first_terms, std::vector<double>{/*aux_loss=*/2, /*peak load=*/2.5, /*in use=*/0.4}) < 1e-6);
}

TEST_CASE("the plan counts only the chosen experts' FLOPs, and the few rows of each") {
  const auto block_of = [](int64_t experts, int64_t chosen) {
    return tiny_hybrid(1, {{"num_experts", experts}, {"num_experts_per_tok", chosen}}).units[1];
  };
  const auto flops = [&](int64_t experts, int64_t chosen) {
    return block_of(experts, chosen)->flops_per_token(Phase::forward, Recompute::none, 1);
  };
  CHECK(flops(8, 3) - flops(8, 2) == 2 * 3 * 16 * 6);
  CHECK(flops(9, 2) - flops(8, 2) == 2 * 16);  // of the router
  CHECK(block_of(8, 8)->matmul_rows_per_token(Phase::forward, Recompute::none) == 1);
  const double of_experts = 2 * (2 * 3 * 16 * 6) / flops(8, 2);
  CHECK(relative_error(block_of(8, 2)->matmul_rows_per_token(Phase::forward, Recompute::none),
                       1 / (1 - of_experts + 4 * of_experts)) < 1e-9);
}

TEST_CASE("quantised experts are never dequantised whole") {
  Trial trial(tiny_hybrid(1, {{"hidden_size", 2048}, {"moe_intermediate_size", 768}, {"num_experts", 128}}), 8);
  Tuning tuning{.adapted = {"model.layers.0.linear_attn.in_proj_z"}};
  for (const Parameter& tensor : tensors_of(trial.model->parameters)) tuning.frozen.insert(tensor.name);
  for (const Projection& projection : projections_of(*trial.model)) tuning.quantized.insert(projection.weight());
  const int64_t whole = trial.model->parameter_count() * size_of(DType::fp32);
  trial.model = std::make_shared<Model>(tuned(*trial.model, tuning));
  CHECK(forecast(trial.job()).memory[Space::device].arena_bytes < whole / 4);
}

}  // namespace shardwise
