#include "sharding/planner/planner.h"

#include <set>

#include "sharding/schedule/schedule.h"
#include "sharding/trial.h"
#include "support/catch.h"

namespace shardwise {
namespace {

// Drawn so widely that any of the streams may be the slowest.
Deployment draw_deployment(std::mt19937& random, const Trial& trial) {
  const auto around = [&](double value) {
    return value * std::pow(10, std::uniform_real_distribution<double>(-1.5, 1.5)(random));
  };
  return {{.is_gpu = random() % 3 != 0,
           .flops_per_s = {{trial.strategy.precision.type, around(1e10)}},
           .memory_bytes_per_s = around(1e10),
           .op_latency_s = around(1e-7),
           .pass_latency_s = around(1e-6),
           .cores = 4,
           .core_bytes_per_s = around(1e9),
           .host_link = {around(1e9), 1e-6},
           .interconnect = {around(1e9), 1e-6},
           .disk_reads = {1e8, 1e-5},
           .disk_writes = {5e7, 1e-5}},
          trial.strategy.precision.type,
          trial.ranks};
}

struct Drawn {
  explicit Drawn(uint32_t seed) : random(seed) {
    trial.strategy.precision.type = trial.strategy.precision.communication_type =
        seed % 2 == 0 ? DType::fp32 : DType::bf16;
    trial.strategy.reproducible = seed % 5 == 4;
    trial.on(1 + static_cast<int>(seed % 3), 3, 1, 12);
    deployment = draw_deployment(random, trial);
  }
  Job job_of(const Strategy& strategy) const { return {*trial.model, strategy, {trial.optimizer, 0, trial.ranks, 0}}; }
  std::vector<Choice> choose(const SearchSpace& search_space, const MemoryLimits& limits) const {
    return choose_strategy(
        {job_of(trial.strategy), search_space, limits, deployment, [](const Strategy&) { return 0; }});
  }

  std::mt19937 random;
  Trial trial{tiny_gpt2(0, 3)};
  Deployment deployment;
};

double shortest_step(const std::vector<Choice>& choices) {
  return std::ranges::min(choices, {}, &Choice::step_seconds).step_seconds;
}

SearchSpace whole_offloads() {
  SearchSpace search_space = SearchSpace::everything(3);
  search_space.shares = false;
  return search_space;
}

}  // namespace

TEST_CASE("the choice never exceeds its limit and more memory is never slower by a worthwhile factor") {
  const int seed = GENERATE(range(0, draws(12, /*one_in=*/8)));
  Drawn drawn(seed);
  const SearchSpace search_space = whole_offloads();
  const std::optional<int64_t> host = drawn.random() % 3 == 0 ? std::optional(150'000) : std::nullopt;
  double before = INFINITY;
  std::set<double> times;
  for (int64_t limit = 60'000 + 1500 * seed; limit < 4'000'000; limit += limit / 3) {
    const std::vector<Choice> choices = drawn.choose(search_space, {limit, host});
    CAPTURE(limit);
    if (choices.empty()) {
      CHECK(std::isinf(before));
      continue;
    }
    const Job job = drawn.job_of(choices.front().strategy);
    CHECK(forecast(job).memory[Space::device].arena_bytes <= limit);
    CHECK(forecast(job).memory[Space::host].arena_bytes <= host.value_or(INT64_MAX));
    CHECK(job.batch_size() == 12);
    const double seconds = predict_step(job, drawn.deployment);
    CHECK(seconds <= before * worthwhile_speedup * (1 + 2e-7));  // the planner compares floats
    const double fastest = shortest_step(choices);
    CHECK(fastest <= before * (1 + 2e-7));
    times.insert(before = fastest);
  }
  CHECK(times.size() > 3);
}

TEST_CASE("no drawn strategy that fits is faster than the choice by a worthwhile factor") {
  const int seed = GENERATE(range(0, draws(10)));
  Drawn drawn(seed);
  if (seed % 2 == 1) drawn.trial.tune(draw_tuning(*drawn.trial.model, drawn.random));
  const SearchSpace search_space = SearchSpace::everything(3);
  for (int draw = 0; draw < draws(15); ++draw) {
    Trial other = drawn.trial;
    draw_strategy(other, drawn.random);
    other.on(drawn.trial.ranks, other.strategy.stage, 1 + draw % 2);
    Strategy& strategy = other.strategy;
    strategy.slice = Strategy{}.slice;
    strategy.tensor_fusion = true;
    strategy.offload.optimizer_shares = strategy.offload.parameter_shares = {};
    strategy.tile_tokens = strategy.shard_ranks = 0;
    strategy.save_in_background = false;
    strategy.batch.wave = draw % 3 == 0 ? strategy.batch.accumulation : 1;
    std::ranges::fill(strategy.recompute, strategy.recompute.front());
    const Job job = drawn.job_of(strategy);
    const MemoryUse memory = forecast(job).memory;
    INFO(other.describe());
    const std::vector<Choice> choices =
        drawn.choose(search_space, {memory[Space::device].arena_bytes, memory[Space::host].arena_bytes});
    REQUIRE_FALSE(choices.empty());
    CHECK(shortest_step(choices) <= predict_step(job, drawn.deployment) * (1 + 2e-7));
    CHECK(choices.front().step_seconds <= shortest_step(choices) * worthwhile_speedup);
  }
}

TEST_CASE("with shares and a disk, the choice fits every limit and is never slower than with whole offloads") {
  const int seed = GENERATE(range(0, draws(8, /*one_in=*/8)));
  Drawn drawn(seed);
  drawn.trial.strategy.slice = 512;
  drawn.trial.strategy.efficient_rows = 16;
  SearchSpace search_space = SearchSpace::everything(3);
  search_space.disk = true;
  const int64_t state = 16 * drawn.trial.model->parameter_count() / drawn.trial.ranks;
  int beyond_whole_offloads = 0;
  // A pairwise grid: each draw meets every limit, and each pair of limits meets in some draw.
  const std::array hosts{130'000 + state / 8, state * 3 / 4, 4 * state};
  for (int64_t device = 84'000, turn = seed; device < 500'000; device += device / 2, ++turn) {
    const MemoryLimits limits{.device = device, .host = hosts.at(turn % 3), .disk = 8 * state};
    CAPTURE(seed, device, turn);
    const std::vector<Choice> whole = drawn.choose(whole_offloads(), limits);
    const std::vector<Choice> choices = drawn.choose(search_space, limits);
    REQUIRE((whole.empty() || !choices.empty()));
    if (choices.empty()) continue;
    CHECK(limits.excess(forecast(drawn.job_of(choices.front().strategy)).memory) == 0);
    CHECK(search_space.allows(drawn.trial.strategy, choices.front().strategy, drawn.trial.ranks));
    const bool gains = whole.empty() || shortest_step(choices) < shortest_step(whole);
    if (!gains) CHECK(shortest_step(choices) <= shortest_step(whole) * (1 + 2e-7));
    beyond_whole_offloads += gains ? 1 : 0;
  }
  CHECK(beyond_whole_offloads > 0);
}

TEST_CASE("an offload is chosen only where it gains a worthwhile factor") {
  Drawn drawn(0);
  drawn.deployment.machine = {.is_gpu = true,
                              .flops_per_s = {{DType::fp32, 1e9}},
                              .memory_bytes_per_s = 1e12,
                              .core_bytes_per_s = 1e15,
                              .host_link = {1e15, 0}};
  // The host's update is all but free, so an offload gains what the device's update takes.
  const auto choices = [&] {
    return drawn.choose({.offload_optimizer = true, .recompute = std::vector(3, false)}, {});
  };
  const std::vector<Choice> close = choices();
  CHECK_FALSE(close.at(0).strategy.offload.optimizer);
  CHECK(close.at(1).step_seconds < close.at(0).step_seconds);
  drawn.deployment.machine.memory_bytes_per_s = 1e6;
  drawn.trial.strategy.batch.sequence_length = drawn.trial.strategy.batch.accumulation = 1;
  CHECK(choices().at(0).strategy.offload.optimizer);
}

TEST_CASE("the planner keeps what is fixed") {
  Drawn drawn(1);
  drawn.trial.on(2, 1, 2).strategy.recompute = {Recompute::none, Recompute::block, Recompute::none};
  const SearchSpace search_space{.offload_optimizer = true, .one_wave = true, .recompute = {false, false, true}};
  const std::vector<Choice> choices = drawn.choose(search_space, {});
  CHECK(choices.size() == 2);
  for (const Choice& choice : choices) {
    const Strategy& s = choice.strategy;
    CHECK(std::tuple(s.stage, s.batch.micro_batch, s.batch.wave, s.offload.activations) == std::tuple(1, 2, 3, false));
    CHECK(s.recompute == drawn.trial.strategy.recompute);
    CHECK(search_space.allows(drawn.trial.strategy, s, drawn.trial.ranks));
    CHECK(SearchSpace{.one_wave = true}.allows(drawn.trial.strategy, s, drawn.trial.ranks) != s.offload.optimizer);
  }
}

TEST_CASE("a prediction is near that of the whole plan with its own waits") {
  Drawn drawn(GENERATE(range(0U, 24U)));
  draw_strategy(drawn.trial, drawn.random);
  drawn.deployment.ranks = drawn.trial.ranks;
  INFO(drawn.trial.describe());
  const Job job = drawn.job_of(drawn.trial.strategy);
  const Program program = compile(unrolled_training_plan(job, job.strategy.batch.accumulation));
  const double ratio =
      predict_step(job, drawn.deployment) / simulate(program.plan, program.waits, drawn.deployment).step_seconds;
  CHECK(ratio > 0.99);
  CHECK(ratio < 1.15);
}

}  // namespace shardwise
