// State in bf16, on the disk, and split among the tiers.
#include "runtime/cpu/cpu_device.h"
#include "sharding/memory_disk.h"
#include "sharding/trial.h"
#include "support/catch.h"

namespace shardwise {
namespace {

// The bytes that last in a space, and those of the gradients that wait there for the update.
int64_t state_bytes_in(Space space, const Job& job) {
  int64_t bytes = 0;
  const auto add = [&](const StoredArray& array) { bytes += array.space == space ? array.bytes() : 0; };
  for (const BucketStorage& storage : job.storage) {
    add(storage.weights);
    add(storage.gradient);
    for (const StoredState& state : storage.states) {
      if (!state.is_weights) add(state);
    }
  }
  return bytes;
}

Trial on_disk(Trial trial) {
  trial.strategy.offload.optimizer = trial.strategy.offload.parameters = true;
  trial.strategy.offload.optimizer_shares = trial.strategy.offload.parameter_shares = {1, 1};
  return trial;
}

}  // namespace

TEST_CASE("state in bf16 takes 8 bytes a parameter, at the peak of a step too") {
  Gpt2Config config = tiny_gpt2(0, 40);
  config.width = 768;  // in a tiny model, the few buckets in flight would be much of the whole
  config.inner_width = 3072;
  config.context = 2;
  Trial trial = Trial(config).on(1, GENERATE(0, 3), 1, GENERATE(1, 3));
  trial.strategy.precision.type = DType::bf16;
  set_state_types(trial.strategy, 2);
  const Job job = trial.job();
  const auto each = [&](int64_t bytes) {
    return static_cast<double>(bytes) / static_cast<double>(job.model.parameter_count());
  };
  CHECK(std::abs(each(state_bytes_in(Space::device, job)) - 8) < 0.02);
  CHECK(each(forecast(job).memory[Space::device].arena_bytes - job.workspace_bytes) < 8.5);
}

TEST_CASE("the shares decide how much of the state lies in each tier") {
  Trial trial = Trial(tiny_gpt2(0, 100)).on(2, 3, 1);
  trial.strategy.tensor_fusion = false;
  trial.strategy.offload.optimizer = trial.strategy.offload.parameters = true;
  trial.strategy.offload.optimizer_shares = trial.strategy.offload.parameter_shares = {0.8, 0.3};
  const Job job = trial.job();
  double all = 0;
  for (const Space space : all_spaces) all += static_cast<double>(state_bytes_in(space, job));
  for (const auto& [space, share] : {std::pair{Space::device, 0.2}, {Space::host, 0.5}, {Space::disk, 0.3}})
    CHECK(std::abs(static_cast<double>(state_bytes_in(space, job)) / all - share) < 0.01);
}

TEST_CASE("a step moves the bytes that its plan states, and each state crosses to the disk once") {
  Trial trial = on_disk(Trial().on(1, 3, 12));
  trial.strategy.precision.type = DType::bf16;
  trial.strategy.slice = 640;
  const Job job = trial.job();
  const Forecast planned = forecast(job);
  MemoryDisk disk(planned.memory[Space::disk].arena_bytes);
  const auto device = make_cpu_device(1);
  const auto alone = make_single_rank_communicator();
  Engine engine(job, compile(job), *device, *alone, &disk);
  engine.load(trial.source);
  disk.bytes_read = disk.bytes_written = 0;
  engine.train({*trial.samples, 0, 12}, {});
  engine.finish();
  CHECK(disk.bytes_read == planned.disk_traffic.read);
  CHECK(disk.bytes_written == planned.disk_traffic.written);
  int64_t elements = 0;
  for (const Bucket& bucket : job.layout.buckets) elements += bucket.elements;
  CHECK(disk.bytes_written == 18 * elements);
  CHECK(disk.bytes_read <= (16 + 2 * 2) * elements);
}

TEST_CASE("the next step's first block does not wait for the last write of this one") {
  Trial trial = on_disk(Trial(tiny_gpt2(0, 12)).on(GENERATE(1, 2), 3, 6));
  trial.strategy.precision.type = DType::bf16;
  const Job job = trial.job();
  const Program program = compile(job).train;
  const std::vector<Op>& ops = program.plan.ops;
  REQUIRE(ops.back().stream == Stream::to_disk);
  // The latest op of the step before that any op up to this block's forward pass waits for.
  int awaited = 0;
  for (int op = 0; op == 0 || ops.at(op - 1).name != "forward block 0 #0"; ++op) {
    for (const int other : program.waits[op]) awaited = std::max(awaited, other > op ? other : 0);
  }
  CHECK(awaited > program.plan.result_op);
  CHECK(awaited < (program.plan.result_op + std::ssize(ops)) / 2);
}

// Its noise is not in the first step's loss or norm. After that, each weight is off by at most bf16's spacing a step.
TEST_CASE("with state in bf16, every drawn strategy stays near the run with state in fp32") {
  Trial trial;
  trial.source = [fresh = trial.source](int parameter, int64_t first, std::span<float> values) {
    fresh(parameter, first, values);
    std::vector<std::byte> rounded(2 * values.size());
    narrow(rounded.data(), DType::bf16, values);
    widen(values, rounded.data(), DType::bf16);
  };
  const Result plain = trial.run();
  std::mt19937 random(1);
  for (int draw = 0; draw < draws(24); ++draw) {
    draw_strategy(trial, random);
    set_state_types(trial.strategy, 1 + draw % 2);
    INFO(trial.describe());
    const Result result = trial.run();
    CHECK(std::abs(result.losses[0] - plain.losses[0]) < 2e-5);
    CHECK(relative_error(result.norms[0], plain.norms[0]) < 1e-3);
    CHECK(largest_difference(result.losses, plain.losses) < 1e-2);
    double bias = 0;
    double distance = 0;
    for (size_t i = 0; i < plain.weights.size(); ++i) {
      bias += std::abs(result.weights[i]) - std::abs(plain.weights[i]);
      distance += std::abs(result.weights[i] - plain.weights[i]);
    }
    // A step moves a weight by 5e-3, and bf16's spacing at the usual weight is 1e-3.
    CHECK(distance / static_cast<double>(plain.weights.size()) < 1e-3);
    CHECK(std::abs(bias) < distance / 15);
  }
}

TEST_CASE("each step and each seed rounds with noise of its own") {
  Trial trial(tiny_gpt2(0, 1));
  set_state_types(trial.strategy, 2);
  trial.strategy.batch.sequence_length = 2;
  // Weight decay alone moves the weights here, by a hundredth of bf16's spacing a step or less.
  trial.optimizer = make_adamw({.epsilon = 1e30, .weight_decay = 1});
  trial.settings = {.schedule = {.peak = 0}};
  trial.held_out = nullptr;
  trial.on(1, 0, 1, 1).samples = std::make_shared<TokenRows>(1, 2, 1);
  const std::vector<float> start = trial.run().weights;
  trial.samples = std::make_shared<TokenRows>(1000, 2, 1);
  trial.settings.schedule.peak = 4e-5;
  const Result decayed = trial.run();

  double before = 0;
  double after = 0;
  const int64_t embedding = trial.model->parameters.front().elements();
  int64_t moved = 0;
  for (int64_t i = 0; i < embedding; ++i) {
    before += std::abs(start[i]);
    after += std::abs(decayed.weights[i]);
    moved += decayed.weights[i] != start[i] ? 1 : 0;
  }
  CHECK(relative_error(1 - after / before, 1 - std::pow(1 - 4e-5, 1000)) < 0.05);
  CHECK(moved > embedding * 98 / 100);  // with the same noise in every step, one weight in a hundred would
  ++trial.settings.seed;
  CHECK_FALSE(trial.run().same_bits(decayed));
}

TEST_CASE("tiles take the MLP's width out of a block's scratch memory") {
  DecoderConfig config = tiny_llama(0, 1);
  config.inner_width = 400;
  const Model model = make_llama(config);
  const auto scratch = [&](int64_t tile) {
    Storage storage{Phase::backward, Recompute::block, DType::bf16, 4096, {}, {}, 256, tile};
    model.units[1]->lay_out(storage);
    return storage.scratch.used();
  };
  CHECK(scratch(0) > 4096 * 2 * 5 * 400);
  CHECK(scratch(64) < 4096 * 2 * 400);
}

}  // namespace shardwise
