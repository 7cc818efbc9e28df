// Shared prefixes, and the heads that score rows, under every strategy. python/test_tasks.py holds them against
// PyTorch.
#include "sharding/prefixes.h"

#include "models/objectives/tasks.h"
#include "sharding/packing.h"
#include "sharding/trial.h"
#include "support/catch.h"

namespace shardwise {
namespace {

// Each row begins with a part of one of the first three, which may be all of it. Some repeat the targets too.
std::shared_ptr<TokenRows> rows_that_start_alike(int64_t count, int64_t most_tokens, uint32_t seed) {
  auto rows = std::make_shared<TokenRows>(count, most_tokens, seed);
  std::mt19937 random(seed);
  for (int64_t row = 3; row < count; ++row) {
    const size_t other = random() % 3;
    const size_t common = std::min(rows->ids[other].size(), rows->ids[row].size());
    const auto length = static_cast<int64_t>(common - random() % 2 * (random() % common));
    std::copy_n(rows->ids[other].begin(), length, rows->ids[row].begin());
    if (row % 2 == 0) std::copy_n(rows->targets[other].begin(), length - 1, rows->targets[row].begin());
  }
  return rows;
}

// Two rows make a sample, with a label or a reference score each.
struct PairRows final : Samples {
  PairRows(std::shared_ptr<TokenRows> its_rows, bool its_targets)
      : rows(std::move(its_rows)), has_targets(its_targets) {}

  int64_t count() const override { return rows->count() / 2; }
  SampleShape shape(int64_t index) const override {
    const SampleShape first = rows->shape(2 * index);
    const SampleShape second = rows->shape(2 * index + 1);
    return {first.tokens + second.tokens,
            has_targets ? first.targets : 1,
            first.masked + second.masked,
            {first.tokens, second.tokens}};
  }
  void read(int64_t index, const NamedTensors& inputs) const override {
    int64_t first = 0;
    for (const int64_t row : {2 * index, 2 * index + 1}) {
      std::ranges::copy(rows->ids[row], inputs["input_ids"].row<int32_t>(first));
      if (has_targets) std::ranges::copy(rows->targets[row], inputs["targets"].row<int32_t>(first));
      *inputs["label"].row<float>(first) = static_cast<float>(has_targets ? 4 * rows->shape(row).targets : row % 3);
      first += std::ssize(rows->ids[row]);
    }
  }

  std::shared_ptr<TokenRows> rows;
  bool has_targets;
};

Trial trial_of_kind(uint32_t kind) {
  Trial trial = kind % 3 == 0
                    ? Trial(tiny_gpt2())
                    : (kind % 3 == 1 ? Trial(tiny_llama())
                                     : Trial(tiny_hybrid(3, {{"attention_dropout", 0}}), DeltaShape::chunk + 15));
  const int64_t most_tokens = trial.strategy.batch.sequence_length;
  trial.samples = rows_that_start_alike(36, most_tokens, kind);
  trial.held_out = rows_that_start_alike(7, most_tokens, kind + 1);
  if (kind % 4 < 2) return trial;
  const bool is_dpo = kind % 4 == 2;
  const TaskOptions task{
      .name = is_dpo ? dpo_task : reward_task,
      .loss = {is_dpo ? SampleLoss::Kind::preference : SampleLoss::Kind::reward, 0.1F, 1, 0, 0, 0.1F},
      .sft_weight = 0.5,
      .labels = {"score"}};
  Trial of_pairs(for_task({.model = *trial.model, .config = {{"model_type", "llama"}}}, task).model, 2 * most_tokens);
  of_pairs.samples = std::make_shared<PairRows>(rows_that_start_alike(72, most_tokens, kind), is_dpo);
  of_pairs.held_out = std::make_shared<PairRows>(rows_that_start_alike(10, most_tokens, kind + 1), is_dpo);
  return of_pairs;
}

}  // namespace

TEST_CASE("shared prefixes change no result, for any task and under any strategy") {
  const uint32_t seed = GENERATE(range(0, draws(12, 3)));
  std::mt19937 random(seed);
  Trial trial = trial_of_kind(seed);
  if (seed % 5 > 2) {
    Tuning tuning = draw_tuning(*trial.model, random);
    tuning.lora.dropout = 0;
    trial.tune(tuning);
  }
  const Result apart = trial.run();
  for (int draw = 0; draw < 3; ++draw) {
    if (draw > 0) draw_strategy(trial, random);
    trial.strategy.shares_prefixes = true;
    if (draw == 2) trial.strategy = packed(trial.strategy, 3 * trial.strategy.batch.sequence_length, 12, trial.ranks);
    INFO("seed " << seed << ": " << trial.describe());
    const Result shared = trial.run();
    check_agreement(shared, apart);
    if (draw == 0) CHECK(!shared.same_bits(apart));
  }
}

TEST_CASE("a prefix tree has each common start once, and rows with little in common are left as they are") {
  TokenRows rows(5, 1, 0);
  rows.ids = {{1, 2, 3}, {1, 2, 4, 5}, {7}, {1, 2, 4}, {1, 2, 3, 5}};
  rows.targets = {{2, 3, 9}, {2, 4, 5, 9}, {9}, {no_target, 4, 9}, {2, 3, 5, 9}};
  const Model model{.inputs = {{"input_ids"}, {"targets"}}};
  const Strategy strategy{.batch = {.sequence_length = 100, .micro_batch = 5}};
  Rows tree = deal_in_order(rows, 0, 5, strategy, 1).front();
  share_prefixes(tree, rows, model);
  CHECK(tree.nodes == std::vector{0, 1, 2, 0, 1, 3, 4, 5, 0, 1, 3, 0, 1, 2, 6});
  CHECK(tree.repeats == std::vector{0, 2, 0, 3, 3});
  CHECK(tree.repeated_targets == 3);

  rows.ids = rows.targets = {std::vector(100, 1), std::vector(100, 2)};
  rows.ids[1][0] = 1;
  tree = deal_in_order(rows, 0, 2, strategy, 1).front();
  share_prefixes(tree, rows, model);
  CHECK(tree.nodes.empty());
}

TEST_CASE("packing keeps the rows of one system prompt together") {
  TokenRows rows(8, 1, 0);
  for (int32_t row = 0; row < 8; ++row) rows.ids[row] = rows.targets[row] = {row % 4 / 2, 5, 5, row};
  Strategy strategy = packed({.batch = {.sequence_length = 4}}, 16, 8, 2);
  strategy.shares_prefixes = true;
  const std::vector<Rows> dealt = deal_step(rows, 0, 8, strategy, 2, {{"input_ids"}, {"targets"}});
  REQUIRE(dealt.size() == 2);
  CHECK(dealt[0].samples == std::vector<int64_t>{0, 1, 4, 5});
  CHECK(dealt[1].samples == std::vector<int64_t>{2, 3, 6, 7});
}

TEST_CASE("long rows agree when attention skips the tiles that an earlier row has computed") {
  DecoderConfig config = tiny_llama(0, 2);
  config.context = 400;
  Trial trial(config);
  trial.samples = rows_that_start_alike(8, config.context, 4);
  trial.held_out = nullptr;
  trial.threads = GENERATE(1, 24);
  const Result apart = trial.on(1, 0, 8, 8).run();
  trial.strategy.shares_prefixes = true;
  check_agreement(trial.run(), apart);
}

}  // namespace shardwise
