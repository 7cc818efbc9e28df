// Ranks on several hosts and in groups: what they compute, and what crosses the network for it.
#include <numeric>

#include "runtime/collectives/tree.h"
#include "sharding/thread_ranks.h"
#include "sharding/trial.h"
#include "support/catch.h"

namespace shardwise {
namespace {

Trial llama_8b_on_64() {
  Trial trial(make_llama({.vocabulary = 128'256,
                          .context = 8192,
                          .width = 4096,
                          .inner_width = 14'336,
                          .heads = 32,
                          .key_heads = 8,
                          .head_size = 128,
                          .windows = std::vector<int64_t>(32),
                          .rotation = {std::vector(64, 1.0F)}}));
  trial.strategy.batch.sequence_length = 2048;
  trial.strategy.precision.type = trial.strategy.precision.communication_type = DType::bf16;
  trial.host_names.clear();
  for (char name = 'a'; name < 'i'; ++name) trial.host_names += std::string(8, name);
  return trial;
}

}  // namespace

TEST_CASE("any hosts and groups agree with one rank, and send what was planned") {
  const std::string names = GENERATE("aabb", "aaab", "abab", "aaabbb", "aabbcc", "abbbbc");
  const int ranks = static_cast<int>(names.size());
  Trial trial(tiny_gpt2(0.1F, 2));
  trial.settings.eval_steps = 2;
  const Result plain = trial.run();
  std::mt19937 random(ranks + names[1] + names[2]);
  for (int draw = 0; draw < draws(12); ++draw) {
    draw_strategy(trial, random);
    trial.on(ranks, std::array{3, 2, 3, 1, 3, 0}.at(draw % 6), 1).host_names = names;
    Strategy& strategy = trial.strategy;
    strategy.batch.wave = 1;
    strategy.shard_ranks = std::array{2, ranks / 2, 0, 0, 1}.at(draw % 5);
    strategy.offload.parameters = strategy.stage == 3 && draw % 4 == 0;
    INFO(trial.describe());
    const Result result = trial.run();
    check_agreement(result, plain);
    const Forecast planned = forecast(trial.job());
    CHECK(result.traffic == planned.traffic);
    CHECK(result.bytes_leaving_host == planned.bytes_leaving_host);
    CHECK(result.bytes_leaving_host > 0);
  }
}

TEST_CASE(
    "a reproducible run has the bits of one rank on any hosts, in any groups, and on more ranks than a tree joins at "
    "once") {
  Trial trial(tiny_gpt2(0.1F, 1));
  trial.strategy.precision.type = trial.strategy.precision.communication_type = DType::bf16;
  trial.strategy.reproducible = true;
  const Result alone = trial.on(1, 0, 1, 18).run();
  for (const auto& [ranks, stage, group, names] :
       {std::tuple{6, 3, 0, "aaab"}, {6, 3, 3, "ab"}, {6, 2, 2, "aaabbb"}, {6, 0, 0, "aabbcc"}, {18, 3, 6, "aab"}}) {
    trial.on(ranks, stage, 1, 18).strategy.shard_ranks = group;
    trial.host_names = names;
    INFO(trial.describe());
    const Result result = trial.run();
    CHECK(result.same_bits(alone));
    CHECK(result.bytes_leaving_host == forecast(trial.job()).bytes_leaving_host);
  }
}

TEST_CASE("Llama 8B on 8 hosts of 8 sends out of a host what a ring would, and with groups only once a step") {
  Trial trial = llama_8b_on_64();
  const double copy = 2.0 * static_cast<double>(trial.model->parameter_count()) * 7 / 8;
  // The embedding, the head and the last block are gathered once in a wave, and not twice.
  const double spared = 2.0 * (2 * 128'256 * 4096 + 218e6) * 7 / 8;
  for (const int64_t waves : {1, 4}) {
    trial.on(64, 3, 1, 64 * waves).strategy.shard_ranks = 0;
    const auto leaving = [&] { return static_cast<double>(forecast(trial.job()).bytes_leaving_host); };
    CHECK(leaving() < 3 * copy * static_cast<double>(waves));
    CHECK(relative_error(leaving(), (3 * copy - spared) * static_cast<double>(waves)) < 0.02);
    trial.strategy.shard_ranks = 8;
    CHECK(relative_error(leaving(), 2 * copy) < 0.001);
  }
}

TEST_CASE("groups leave the optimizer's state sharded over all ranks") {
  Trial trial = llama_8b_on_64().on(64, 3, 1, 128);
  const auto optimizer_bytes = [&] { return forecast(trial.job()).memory[Space::device][Purpose::optimizer]; };
  const int64_t without_groups = optimizer_bytes();
  trial.strategy.shard_ranks = 8;
  CHECK(optimizer_bytes() == without_groups);
  CHECK(without_groups < 13 * trial.model->parameter_count() / 64);
}

TEST_CASE("a tree gives every rank each rank's value once, with few messages") {
  const int ranks = GENERATE(1, 2, 16, 17, 33, 257, 1000);
  std::vector<std::vector<int>> values(ranks);
  std::vector<std::vector<TreeLevel>> levels(ranks);
  for (int rank = 0; rank < ranks; ++rank) {
    values[rank] = {rank};
    levels[rank] = tree_levels(rank, ranks);
  }
  for (size_t level = 0; level < levels[0].size(); ++level) {
    std::vector<std::vector<int>> joined(ranks);
    std::vector<std::vector<int>> targets(ranks);
    for (int rank = 0; rank < ranks; ++rank) {
      REQUIRE(levels[rank].at(level).sources.size() <= tree_fan_in);
      for (const int source : levels[rank][level].sources) {
        joined[rank].insert(joined[rank].end(), values[source].begin(), values[source].end());
        if (source != rank) targets[source].push_back(rank);
      }
    }
    for (int rank = 0; rank < ranks; ++rank) REQUIRE(targets[rank] == levels[rank][level].targets);
    values = joined;
  }
  std::vector<int> all(ranks);
  std::iota(all.begin(), all.end(), 0);
  CHECK(std::ranges::count(values, all) == ranks);
}

TEST_CASE("texts reach all of many ranks whole and in order") {
  constexpr int ranks = 19;
  const auto text_of_rank = [](int rank) { return rank % 3 == 0 ? "" : std::string(rank, '\0') + "12:"; };
  std::vector<std::string> expected(ranks);
  for (int rank = 0; rank < ranks; ++rank) expected[rank] = text_of_rank(rank);
  std::vector<std::tuple<std::vector<std::string>, std::string, int64_t>> seen(ranks);
  on_ranks(ranks, [&](Communicator& all) {
    seen[all.rank()] = {all.all_gather_text(text_of_rank(all.rank())),
                        first_text(all, all.rank() >= 17 ? std::to_string(all.rank()) : ""),
                        all_reduce_sum(all, all.rank())};
  });
  CHECK(std::ranges::count(seen, std::tuple(expected, std::string("17"), int64_t{171})) == ranks);
}

}  // namespace shardwise
