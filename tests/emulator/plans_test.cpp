// Whole training steps on one emulated GPU.
#include "emulator/emulator.h"
#include "sharding/trial.h"
#include "support/catch.h"

namespace shardwise {
namespace {

Trial offloaded_trial(int64_t steps) {
  Trial trial = Trial(tiny_gpt2(0.1F, 2)).on(1, 3, 1, 2);
  trial.strategy.offload.optimizer = trial.strategy.offload.parameters = trial.strategy.offload.activations = true;
  trial.strategy.batch.sequence_length = 1;  // so that every row fills its buffers
  trial.samples = std::make_shared<TokenRows>(2 * steps, 1, 1);
  trial.held_out = nullptr;
  return trial;
}

void declare_host_accesses(Plan& plan) {
  for (Op& op : plan.ops) {
    if (op.stream != Stream::host && !op.on_host) continue;
    op.call = [declared = op](const Launch& launch) {
      for (const Region& region : declared.reads)
        emulator::declare_host_access(launch[region].data, region.bytes(), false);
      for (const Region& region : declared.writes)
        emulator::declare_host_access(launch[region].data, region.bytes(), true);
      declared.call(launch);
    };
  }
}

// The rule that a run breaks without one of its waits, or nothing.
std::string fault_without(const std::optional<Wait>& wait) {
  Trial trial = offloaded_trial(3);
  trial.tamper = [&](Programs& programs, const Job&) {
    declare_host_accesses(programs.train.plan);
    if (wait) std::erase(programs.train.waits[wait->consumer], wait->producer);
  };
  try {
    trial.run();
  } catch (const std::exception& error) {
    const std::string fault = emulator::take_fault();
    return fault.empty() ? std::string("another failure: ") + error.what() : fault;
  }
  return emulator::take_fault();
}

}  // namespace

TEST_CASE("a step holds up the launching thread once") {
  const auto blocking_calls = [](int64_t steps) {
    const int64_t before = emulator::blocking_calls();
    offloaded_trial(steps).run();
    return emulator::blocking_calls() - before;
  };
  CHECK(blocking_calls(5) - blocking_calls(2) == 3);
}

TEST_CASE("the laps of a loop break no rule") {
  Trial trial = offloaded_trial(9).on(1, 3, 1, 9);
  trial.tamper = [](Programs& programs, const Job&) {
    REQUIRE(programs.train.plan.loop.laps == 3);
    declare_host_accesses(programs.train.plan);
  };
  trial.run();
  CHECK(emulator::take_fault().empty());
}

TEST_CASE("a wait removed from a training step is caught") {
  const std::string control = fault_without(std::nullopt);
  INFO(control);
  REQUIRE(control.empty());
  const Trial trial = offloaded_trial(3);
  const Job job = trial.job();
  const std::vector<Wait> waits = necessary_waits(compile(job).train);
  for (const Wait& wait : waits) {
    INFO(wait.description);
    check_mentions(fault_without(wait), {"a race"});
  }
  CHECK(waits.size() > 15);
}

}  // namespace shardwise
