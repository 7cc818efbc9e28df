#include "sharding/packing.h"

#include <numeric>

#include "sharding/trial.h"
#include "support/catch.h"

namespace shardwise {

TEST_CASE("a packed step has each sample once, within the budget and the plan, and its ranks get even work") {
  std::mt19937 random(GENERATE(range(0, 200)));
  const auto below = [&](int64_t limit) { return static_cast<int64_t>(random() % limit); };
  const int ranks = 1 + static_cast<int>(below(5));
  const int64_t longest_row = 1 + below(40);
  const TokenRows rows(1 + below(70), longest_row, random());
  const Strategy strategy =
      packed({.batch = {.sequence_length = longest_row}}, longest_row + below(3 * longest_row), rows.count(), ranks);
  const std::vector<Rows> dealt = deal_step(rows, 0, rows.count(), strategy, ranks);
  CHECK(std::ssize(dealt) <= strategy.batch.accumulation * ranks);

  std::vector<int64_t> seen;
  std::vector<int64_t> by_rank(ranks);
  for (size_t number = 0; number < dealt.size(); ++number) {
    CHECK(dealt[number].tokens() <= strategy.batch.token_budget);
    seen.insert(seen.end(), dealt[number].samples.begin(), dealt[number].samples.end());
    by_rank[number % ranks] += dealt[number].tokens();
  }
  std::vector<int64_t> all(rows.count());
  std::iota(all.begin(), all.end(), 0);
  std::ranges::sort(seen);
  CHECK(seen == all);
  CHECK(std::ranges::max(by_rank) - std::ranges::min(by_rank) <= longest_row);
}

TEST_CASE("every drawn strategy agrees with the plain run when it packs") {
  const uint32_t seed = GENERATE(range(0, draws(16)));
  std::mt19937 random(seed);
  Trial trial = seed % 2 == 0 ? Trial(tiny_gpt2(0.1F)) : Trial(tiny_llama(0.1F));
  const Result expected = trial.on(1, 0, 12).run();
  draw_strategy(trial, random);
  const int64_t longest_row = trial.strategy.batch.sequence_length;
  trial.strategy =
      packed(trial.strategy, longest_row + static_cast<int64_t>(random() % (2 * longest_row)), 12, trial.ranks);
  INFO("seed " << seed << ": " << trial.describe());
  check_agreement(trial.run(), expected);
}

TEST_CASE("a reproducible run that packs has the same bits on any ranks") {
  Trial trial(tiny_llama(0.1F));
  trial.strategy.reproducible = true;
  const auto on = [&](int ranks, int stage) {
    trial.on(ranks, stage, 1);
    trial.strategy.batch.wave = stage;
    trial.strategy = packed(trial.strategy, 2 * trial.strategy.batch.sequence_length - 1, 12, ranks);
    return trial.run();
  };
  const Result expected = on(1, 1);
  for (const int ranks : {2, 3, 5}) CHECK(on(ranks, 1 + ranks % 3).same_bits(expected));
}

TEST_CASE("a packed step of short rows leaves out the collectives of the waves that it does not need") {
  Trial trial;
  trial.samples = std::make_shared<TokenRows>(36, 2, 1);
  const Traffic unpacked = trial.on(2, 3, 1).run().traffic;
  trial.strategy = packed(trial.strategy, trial.strategy.batch.sequence_length, 12, 2);
  CHECK(trial.strategy.batch.accumulation == 6);
  CHECK(4 * trial.run().traffic.bytes_sent < unpacked.bytes_sent);
}

}  // namespace shardwise
