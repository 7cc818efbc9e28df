// Steps of many waves, whose plans loop, against the same steps with every wave written out.
#include "sharding/schedule/schedule.h"
#include "sharding/trial.h"
#include "support/catch.h"

namespace shardwise {
namespace {

Trial drawn_long_step(uint32_t seed) {
  std::mt19937 random(seed);
  // The buckets of a model with one block are never dropped between two waves.
  const int64_t blocks = seed % 5 == 0 ? 1 : 3;
  Trial trial = seed % 2 == 0 ? Trial(tiny_gpt2(0.1F, blocks)) : Trial(tiny_llama(0.1F, blocks));
  trial.strategy.precision.type = trial.strategy.precision.communication_type =
      seed % 4 < 2 ? DType::fp32 : DType::bf16;
  if (seed % 3 == 1) trial.tune(draw_tuning(*trial.model, random));
  draw_strategy(trial, random);
  trial.strategy.reproducible = random() % 4 == 0;
  set_state_types(trial.strategy, random() % 3);
  draw_many_waves(trial, random);
  return trial;
}

Plan written_out(const Job& job) { return unrolled_training_plan(job, job.strategy.batch.accumulation); }

}  // namespace

TEST_CASE("a loop over waves gives the bits of the waves written out") {
  Trial trial = drawn_long_step(GENERATE(range(0, draws(24))));
  INFO(trial.describe());
  const Result looped = trial.run();
  trial.tamper = [](Programs& programs, const Job& job) { programs.train = compile(written_out(job)); };
  CHECK(trial.run().same_bits(looped));
}

TEST_CASE("a loop over waves launches and sends what the waves written out do") {
  const Trial trial = drawn_long_step(GENERATE(range(0, draws(200))));
  INFO(trial.describe());
  const Job job = trial.job();
  const Plan looped = training_plan(job);
  const Plan unrolled = written_out(job);
  REQUIRE(looped.loop.laps > 1);

  const auto outline = [](const Op& op) {
    return std::tuple(op.name.substr(0, op.name.find_last_not_of("0123456789") + 1), op.stream, op.cost.flops,
                      op.cost.bytes, op.cost.network.sent);
  };
  size_t launches = 0;
  size_t alike = 0;
  looped.for_each_launch(looped.loop.laps, [&](int op, int64_t /*lap*/) {
    alike += outline(looped.ops[op]) == outline(unrolled.ops.at(launches++)) ? 1 : 0;
  });
  CHECK(alike == unrolled.ops.size());

  CHECK(looped.traffic() == unrolled.traffic());
  CHECK(looped.bytes_leaving_host() == unrolled.bytes_leaving_host());
  CHECK(looped.disk_traffic().read == unrolled.disk_traffic().read);
  CHECK(looped.disk_traffic().written == unrolled.disk_traffic().written);
}

// Placement is a heuristic, so a single draw may come out a few percent larger or smaller.
TEST_CASE("a loop over waves takes the memory of the waves written out") {
  const int count = draws(200);
  double ratios = 0;
  for (int seed = 0; seed < count; ++seed) {
    const Trial trial = drawn_long_step(seed);
    const Job job = trial.job();
    const auto bytes = [](const Plan& plan) {
      const MemoryUse memory = place(plan).memory;
      return static_cast<double>(memory[Space::device].arena_bytes + memory[Space::host].arena_bytes);
    };
    ratios += bytes(training_plan(job)) / bytes(written_out(job));
  }
  CHECK(ratios / count == Approx(1).margin(0.005));
}

TEST_CASE("a plan does not grow with the accumulation") {
  Trial trial;
  trial.strategy.offload.optimizer = GENERATE(false, true);
  const int stage = GENERATE(1, 3);
  const auto with_accumulation = [&](int64_t count) { return forecast(trial.on(2, stage, 1, 2 * count).job()); };
  CHECK(with_accumulation(10'000).plan_bytes == with_accumulation(4).plan_bytes);
}

}  // namespace shardwise
