// Whole training steps on one emulated GPU.
#include "emulator/emulator.h"
#include "sharding/trial.h"
#include "support/catch.h"

namespace shardwise {
namespace {

Trial offloaded_trial(int64_t steps) {
  Trial trial = Trial(tiny_gpt2(0.1F, 2)).on(1, 3, 1, 2);
  trial.strategy.offload_optimizer = trial.strategy.offload_parameters = trial.strategy.offload_activations = true;
  trial.strategy.sequence_length = 1;  // so that every row fills its buffers
  trial.samples = std::make_shared<TokenRows>(2 * steps, 1, 1);
  trial.held_out = nullptr;
  return trial;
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

TEST_CASE("a wait removed from a training step is caught") {
  Trial trial = offloaded_trial(3);
  const Result intact = trial.run();
  const Job job = trial.job();
  const std::vector<Wait> waits = necessary_waits(compile(job).train);
  for (const Wait& wait : waits) {
    trial.tamper = [&](Programs& programs, int /*rank*/) {
      std::erase(programs.train.waits[wait.consumer], wait.producer);
    };
    bool changed = true;
    try {
      changed = !trial.run().same_bits(intact);
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): it counts as a change
    }
    INFO(wait.description);
    CHECK((!emulator::take_fault().empty() || changed));
  }
  CHECK(waits.size() > 15);
}

}  // namespace shardwise
