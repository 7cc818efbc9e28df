// The derived waits, checked by things that share none of their logic: delays, poison, and ops run out of order.
#include <chrono>
#include <cstring>
#include <future>
#include <map>
#include <thread>

#include "sharding/trial.h"
#include "support/catch.h"

namespace shardwise {
namespace {

using Call = std::function<void(const Launch&)>;

// All ones: NaN in every floating-point type, and no valid id.
void poison(const Launch& launch, const Region& region) {
  if (region.space != Space::disk) return void(std::memset(launch[region].data, 0xff, region.bytes()));
  std::vector<uint8_t> ones(region.bytes(), 0xff);
  launch.write(region, Tensor::dense(ones.data(), DType::byte, 1, region.bytes()));
}

// What an op writes without reading it is dead until the op has run.
Call output_poisoner(const Op& op, int64_t most_bytes = INT64_MAX) {
  std::vector<Region> outputs;
  for (const Region& written : op.writes) {
    const auto read = std::ranges::find_if(
        op.reads, [&](const Region& other) { return other.contains(written) || written.contains(other); });
    if (read == op.reads.end()) {
      outputs.push_back(written);
    } else if (!read->contains(written)) {  // a gather in place
      const int64_t before = (read->offset - written.offset) / size_of(written.type);
      outputs.push_back(written.slice(0, before));
      outputs.push_back(written.slice(before + read->count, written.count - before - read->count));
    }
  }
  std::erase_if(outputs, [&](const Region& region) { return region.count == 0 || region.bytes() > most_bytes; });
  return [outputs](const Launch& launch) {
    for (const Region& region : outputs) poison(launch, region);
  };
}

void prepend(Op& op, Call first) {
  op.call = [first = std::move(first), call = op.call](const Launch& launch) {
    first(launch);
    call(launch);
  };
}

// Adds an op that poisons each buffer where it dies.
Program with_poisoned_deaths(const Plan& plan) {
  Plan poisoned{.buffers = plan.buffers, .loop = plan.loop};
  for (Buffer& buffer : poisoned.buffers) buffer.first_op = buffer.last_op = -1;
  std::multimap<int, int> deaths;
  for (int index = 0; index < std::ssize(plan.buffers); ++index) {
    if (!plan.buffers[index].persistent && plan.buffers[index].bytes > 0)
      deaths.emplace(plan.buffers[index].last_op, index);
  }
  for (int op = 0; op < std::ssize(plan.ops); ++op) {
    if (op == plan.result_op) poisoned.result_op = static_cast<int>(poisoned.ops.size());
    if (op == plan.loop.first_op) poisoned.loop.first_op = static_cast<int>(poisoned.ops.size());
    if (op == plan.loop.end_op) poisoned.loop.end_op = static_cast<int>(poisoned.ops.size());
    poisoned.add(plan.ops[op]);
    for (auto [death, end] = deaths.equal_range(op); death != end; ++death) {
      const Buffer& buffer = plan.buffers[death->second];
      const Region whole{death->second, buffer.space, DType::byte, 0, buffer.bytes};
      poisoned.add({.stream = plan.ops[op].stream, .writes = {whole}, .call = [=](const Launch& launch) {
                      poison(launch, whole);
                    }});
    }
  }
  return compile(std::move(poisoned));
}

void disturb(Programs& programs, const std::function<std::chrono::microseconds(const Op&)>& delay_of) {
  for (Program* program :
       {&programs.load, &programs.refresh, &programs.evaluate, &programs.train, &programs.save, &programs.save_state}) {
    for (Op& op : program->plan.ops) {
      const std::chrono::microseconds delay = delay_of(op);
      // Only the kernels' workspace is larger than this. Poisoning it before every op would take most of the time.
      const int64_t most_bytes = delay.count() > 0 ? INT64_MAX : 1 << 20;
      prepend(op, [delay, poisoner = output_poisoner(op, most_bytes)](const Launch& launch) {
        poisoner(launch);
        std::this_thread::sleep_for(delay);
      });
    }
  }
}

// How a wait is put to the test. In each case its producer begins to write, and is then held back until its consumer
// has run.
enum class Swap : uint8_t {
  control,  // the wait stays, so the producer soon gives up holding back
  after,    // the wait is removed, and the producer runs after the consumer
  amid,     // the wait is removed, and the producer runs when the consumer has only just begun to write
};

void swap_order(Program& program, const Wait& wait, Swap swap) {
  struct Signals {
    std::promise<void> begun;
    std::promise<void> consumed;
    std::promise<void> produced;
    int producer_runs = 0;
    int consumer_runs = 0;
  };
  const auto signals = std::make_shared<Signals>();
  const auto await = [=](std::promise<void>& signal) {
    signal.get_future().wait_for(std::chrono::milliseconds(swap == Swap::control ? 5 : 10'000));
  };
  if (swap != Swap::control) std::erase(program.waits[wait.consumer], wait.producer);
  Op& early = program.plan.ops[wait.producer];
  Op& late = program.plan.ops[wait.consumer];
  early.call = [=, call = early.call, poisoner = output_poisoner(early)](const Launch& launch) {
    if (signals->producer_runs++ > 0) return call(launch);
    poisoner(launch);
    signals->begun.set_value();
    await(signals->consumed);
    call(launch);
    signals->produced.set_value();
  };
  const int run = wait.producer < wait.consumer ? 0 : 1;
  late.call = [=, call = late.call, poisoner = output_poisoner(late)](const Launch& launch) {
    if (signals->consumer_runs++ != run) return call(launch);
    await(signals->begun);
    try {
      swap == Swap::amid ? poisoner(launch) : call(launch);
    } catch (...) {
      signals->consumed.set_value();
      throw;
    }
    signals->consumed.set_value();
    await(signals->produced);
    if (swap == Swap::amid) call(launch);
  };
}

}  // namespace

TEST_CASE("random delays and poisoned memory change no bit") {
  const uint32_t seed = GENERATE(range(0, draws(30)));
  std::mt19937 random(seed);
  Trial trial = (seed + seed / 2) % 2 == 0 ? Trial(tiny_gpt2(0.1F)) : Trial(tiny_llama(0.1F));
  if (seed % 5 == 1) trial = Trial(tiny_hybrid(), DeltaShape::chunk + 15);
  trial.strategy.precision.type = trial.strategy.precision.communication_type =
      seed % 4 < 2 ? DType::fp32 : DType::bf16;
  trial.settings.eval_steps = 2;
  if (seed % 3 == 1) trial.tune(draw_tuning(*trial.model, random));
  draw_strategy(trial, random);
  trial.strategy.reproducible = seed % 3 == 0;
  set_state_types(trial.strategy, random() % 3);
  if (seed % 5 < 2) draw_many_waves(trial, random);
  INFO(trial.describe());
  const Result calm = trial.run();
  trial.tamper = [seed](Programs& programs, const Job& own) {
    if (seed % 2 == 1) {
      for (Program* program : {&programs.train, &programs.evaluate}) *program = with_poisoned_deaths(program->plan);
    }
    std::mt19937 delays(seed * 8 + own.rank);
    disturb(programs, [&](const Op&) { return std::chrono::microseconds(delays() % 8 == 0 ? delays() % 1500 : 0); });
  };
  CHECK(trial.run().same_bits(calm));
}

TEST_CASE("a save holds its own step however slow the copies and the writer are") {
  const int cell = GENERATE(range(0, draws(2 * 2 * 3)));
  Trial trial = Trial(tiny_gpt2(0.1F, 2)).on(2, cell % 4 < 2 ? 3 : 0, 2, 4);
  trial.strategy.precision.type = DType::bf16;
  const int tier = cell % 3;
  trial.strategy.offload.optimizer = tier > 0;
  trial.strategy.offload.optimizer_shares.on_disk = tier == 2 ? 0.7 : 0;
  trial.strategy.save_in_background = cell % 2 == 0;
  trial.strategy.slice = 2560;
  std::vector<std::vector<float>> expected;
  for (const int64_t steps : {2, 4}) {
    trial.samples = std::make_shared<TokenRows>(4 * steps, trial.strategy.batch.sequence_length, 1);
    expected.push_back(trial.run().weights);
  }
  trial.save_steps = 2;
  for (const Stream slow : {tier == 2 ? Stream::from_disk : Stream::to_host, Stream::host}) {
    trial.tamper = [=](Programs& programs, const Job&) {
      disturb(programs, [=](const Op& op) { return std::chrono::microseconds(op.stream == slow ? 300 : 0); });
    };
    CHECK((trial.run().saved_weights == expected));
  }
}

TEST_CASE("one slow stream changes no bit") {
  const int cell = GENERATE(range(0, draws(2 * 2)));
  const int stage = cell < 2 ? 3 : 1;
  const bool offload = cell % 2 == 0;
  Trial trial = (offload == (stage == 3) ? Trial(tiny_llama(0, 3)) : Trial(tiny_gpt2(0, 3))).on(2, stage, 3);
  trial.strategy.slice = 640;  // several pieces in each reduction and copy
  trial.strategy.offload.optimizer = trial.strategy.offload.activations = offload;
  trial.strategy.offload.parameters = offload && stage == 3;
  trial.strategy.offload.optimizer_shares = trial.strategy.offload.parameter_shares = {1, 0.4};
  trial.settings.eval_steps = 1;
  trial.tamper = [](Programs& programs, const Job&) {
    for (Program* program : {&programs.evaluate, &programs.train, &programs.save}) run_serially(*program);
  };
  const Result serial = trial.run();
  for (size_t slow = 0; slow < stream_count; ++slow) {
    trial.tamper = [slow](Programs& programs, const Job&) {
      disturb(programs, [&](const Op& op) { return std::chrono::microseconds(index_of(op.stream) == slow ? 500 : 0); });
    };
    CAPTURE(trial.describe(), slow);
    CHECK(trial.run().same_bits(serial));
  }
}

TEST_CASE("removing any one wait is caught", "[races on purpose]") {
  const int tier = 2 - GENERATE(range(0, draws(3)));
  const bool offload = tier > 0;
  Trial trial = (offload ? Trial(tiny_gpt2(0.1F, 3 - tier)) : Trial(tiny_llama(0.1F, 2))).on(2, 3, 1, 4);
  const auto full_rows = std::make_shared<TokenRows>(12, 1, 0);  // short ones would leave parts of buffers unused
  for (int32_t row = 0; row < 12; ++row) {
    full_rows->ids[row].resize(trial.strategy.batch.sequence_length);
    std::ranges::generate(full_rows->ids[row], [id = row]() mutable { return id++; });
    full_rows->targets[row] = full_rows->ids[row];
  }
  trial.samples = full_rows;
  trial.strategy.offload.optimizer = trial.strategy.offload.parameters = trial.strategy.offload.activations = offload;
  if (tier == 2) trial.strategy.offload.optimizer_shares = trial.strategy.offload.parameter_shares = {1, 1};
  const Result intact = trial.run();
  const Job job = trial.job();
  const std::vector<Wait> waits = necessary_waits(compile(job).train);
  for (const Wait& wait : waits) {
    const auto changes_result = [&](Swap swap) {
      trial.tamper = [&](Programs& programs, const Job& own) {
        disturb(programs, [](const Op&) { return std::chrono::microseconds(0); });
        if (own.rank == 0) swap_order(programs.train, wait, swap);
      };
      try {
        return !trial.run().same_bits(intact);
      } catch (const std::exception& error) {
        // Poison that is read ends as an id out of range, or as a gradient or a loss of NaN. Any other failure proves
        // nothing.
        const std::string message = error.what();
        CAPTURE(message);
        const auto mentions = [&](const char* part) { return message.find(part) != std::string::npos; };
        CHECK(std::ranges::any_of(std::array{"outside", "not finite", "is nan", "is -nan"}, mentions));
        return true;
      }
    };
    INFO(wait.description);
    CHECK_FALSE(changes_result(Swap::control));
    CHECK((changes_result(Swap::after) || changes_result(Swap::amid)));
  }
  CHECK(waits.size() > 20);
}

}  // namespace shardwise
