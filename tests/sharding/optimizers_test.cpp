// The built-in optimizers under every strategy. python/test_optimizers.py holds them against PyTorch.
#include "sharding/optimizer/matrix_owners.h"
#include "sharding/optimizer/momentum.h"
#include "sharding/optimizer/muon.h"
#include "sharding/schedule/schedule.h"
#include "sharding/trial.h"
#include "support/catch.h"

#include <numeric>

namespace shardwise {
namespace {

// Every other draw has Muon, whose plans are the most intricate.
Trial trial_with_optimizer(uint32_t seed, std::mt19937& random) {
  Trial trial =
      seed % 3 == 0 ? Trial(tiny_llama(0.1F)) : (seed % 3 == 1 ? Trial(tiny_gpt2()) : Trial(tiny_hybrid(), 20));
  if (seed % 5 == 4) trial.tune(draw_tuning(*trial.model, random));
  const ParameterGroups groups{0.1, {{trial.model->parameters.front().name, {0.5, 0.0}}}};
  const AdamSettings adam{
      .epsilon = 1e-5, .weight_decay = 0.1, .has_8_bits = seed % 2 == 1, .by_tensor = groups.by_tensor};
  const std::array others{make_adamw(adam), make_sgd(0.9, /*nesterov=*/true, groups), make_lion(0.9, 0.99, groups)};
  trial.optimizer = seed % 2 == 0 ? make_muon({.adam = adam}, *trial.model) : others.at(seed / 2 % 3);
  return trial;
}

}  // namespace

TEST_CASE("every optimizer gives a reproducible run the same bits on any ranks and tiers") {
  const uint32_t seed = GENERATE(range(0, draws(18, 3)));
  std::mt19937 random(seed);
  Trial trial = trial_with_optimizer(seed, random);
  trial.strategy.precision.type = trial.strategy.precision.communication_type =
      std::array{DType::fp32, DType::bf16, DType::fp16}.at(random() % 3);
  set_state_types(trial.strategy, random() % 3);
  trial.settings.loss_scaling = {.initial = 64};
  trial.strategy.reproducible = true;
  const Result expected = trial.on(1, 0, 1).run();
  REQUIRE(std::ranges::count(expected.skipped, true) == 0);
  for (int draw = 0; draw < 3; ++draw) {
    draw_strategy(trial, random);
    trial.strategy.tile_tokens = 0;
    trial.on(trial.ranks, trial.strategy.stage, 1);
    INFO("seed " << seed << ", " << trial.optimizer->name() << ": " << trial.describe());
    const Result result = trial.run();
    CHECK(result.same_bits(expected));
    CHECK(result.traffic == forecast(trial.job()).traffic);
  }
}

TEST_CASE("Muon agrees with its plain run under every drawn strategy") {
  const uint32_t seed = 2 * GENERATE(range(0, draws(8)));
  std::mt19937 random(seed);
  Trial trial = trial_with_optimizer(seed, random);
  const Result plain = trial.run();
  for (int draw = 0; draw < 3; ++draw) {
    draw_strategy(trial, random);
    INFO("seed " << seed << ": " << trial.describe());
    const Result result = trial.run();
    check_agreement(result, plain);
    CHECK(result.bytes_leaving_host == forecast(trial.job()).bytes_leaving_host);
  }
}

TEST_CASE("a skipped step changes nothing under any optimizer") {
  const uint32_t seed = GENERATE(0, 1, 3, 5);
  std::mt19937 random(seed);
  Trial trial = trial_with_optimizer(seed, random).on(2, 3, 3);
  const auto rows = std::make_shared<TokenRows>(24, 9, 1);
  trial.strategy.offload.optimizer = true;
  trial.samples = std::make_shared<TokenRows>(12, 9, 1);
  const Result one_step = trial.run();
  for (int row = 12; row < 24; ++row) std::ranges::fill(rows->targets[row], no_target);
  trial.samples = rows;
  const Result result = trial.run();
  CHECK(result.skipped == std::vector{false, true});
  CHECK(result.weights == one_step.weights);
}

TEST_CASE("each of Llama 8B's matrices is orthogonalised once, and eight ranks share the work evenly") {
  DecoderConfig config{.vocabulary = 128256,
                       .context = 8,
                       .width = 4096,
                       .inner_width = 14336,
                       .heads = 32,
                       .key_heads = 8,
                       .head_size = 128,
                       .windows = std::vector<int64_t>(32),
                       .rotation = {{1}}};
  Trial trial(config);
  trial.optimizer = make_muon({}, *trial.model);
  trial.on(8, GENERATE(0, 3), 1, 8);
  const auto flops = [](double side, double length) { return 5 * (4 * side * side * length + 2 * side * side * side); };
  const double expected = 32 * (3 * flops(4096, 14336) + 2 * flops(4096, 4096) + 2 * flops(1024, 4096));
  std::vector<double> by_rank(8);
  for (int rank = 0; rank < 8; ++rank) {
    for (const Op& op : training_plan(trial.job(rank)).ops)
      by_rank[rank] += op.name.starts_with("transform") ? op.cost.flops : 0;
  }
  CHECK(std::abs(std::reduce(by_rank.begin(), by_rank.end()) / expected - 1) < 1e-9);
  CHECK(std::ranges::max(by_rank) <= 1.15 * expected / 8);
  CHECK(matrix_work(trial.job()).matrices == 32 * 7);
}

}  // namespace shardwise
