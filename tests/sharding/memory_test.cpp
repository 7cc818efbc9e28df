// What plans take in memory and traffic, against the formulas. Large models are only planned.
#include "sharding/schedule/schedule.h"
#include "sharding/trial.h"
#include "support/catch.h"

namespace shardwise {
namespace {

// GPT-2 124M unless told otherwise, in bf16.
Trial large(const Gpt2Config& config = {}) {
  Trial trial(make_gpt2(config));
  trial.strategy.batch.sequence_length = 1024;
  trial.strategy.precision.type = trial.strategy.precision.communication_type = DType::bf16;
  return trial;
}

SpaceUse on_device(const Trial& trial) { return forecast(trial.job()).memory[Space::device]; }

double ratio(int64_t value, int64_t other) { return static_cast<double>(value) / static_cast<double>(other); }

int64_t weight_bytes_from_host(const Plan& plan) {
  int64_t bytes = 0;
  for (const Op& op : plan.ops) {
    if (op.stream != Stream::to_device || plan.buffers[op.writes[0].buffer].purpose != Purpose::parameters) continue;
    bytes += op.writes[0].bytes();
  }
  return bytes;
}

// Whether `later` can start while `earlier`, of the same run, has not ended.
bool may_overlap(const Program& program, const std::string& earlier, const std::string& later) {
  const std::vector<Op>& ops = program.plan.ops;
  const auto first = std::ranges::find(ops, earlier, &Op::name) - ops.begin();
  REQUIRE(first < std::ssize(ops));
  const auto second = std::find_if(ops.begin() + first, ops.end(), [&](const Op& op) { return op.name == later; });
  REQUIRE(second != ops.end());
  return !ordered_after(program, static_cast<int>(first))[second - ops.begin()];
}

}  // namespace

TEST_CASE("each stage shards what it should") {
  Trial trial = large();
  const int64_t parameters = trial.model->parameter_count();
  const int ranks = GENERATE(2, 3, 8, 64);
  const int stage = GENERATE(0, 1, 2, 3);
  const SpaceUse use = on_device(trial.on(ranks, stage, 1, int64_t{2} * ranks));
  const auto check = [&](Purpose purpose, int64_t bytes_each, int sharded_from, int64_t in_flight) {
    CAPTURE(ranks, stage, name_of(purpose));
    const int64_t share = parameters * bytes_each / (stage >= sharded_from ? ranks : 1);
    CHECK(use[purpose] >= share);
    CHECK(use[purpose] <= share + share / 200 + (stage >= sharded_from ? in_flight * bytes_each : 0));
  };
  constexpr int64_t embedding = (round_up(50'257, 64) + 1024) * 768;
  constexpr int64_t embedding_and_two_blocks = embedding + 2 * 7'089'408 + 3 * 64 * 64;
  check(Purpose::optimizer, 12, 1, 0);
  check(Purpose::gradients, 4, 2, embedding_and_two_blocks);
  check(Purpose::parameters, 2, 3, embedding_and_two_blocks);
}

TEST_CASE("traffic is that of the ZeRO paper") {
  Gpt2Config untied;
  untied.tied_head = false;
  Trial trial = large(untied);
  trial.strategy.precision.type = trial.strategy.precision.communication_type = DType::fp32;
  const std::array<int64_t, 4> trips{2, 2, 3 + 1, 9};  // in three waves
  for (int stage = 0; stage <= 3; ++stage) {
    const int64_t most = trips[stage] * trial.model->parameter_count() * 4 * 7 / 8;
    const double share = ratio(forecast(trial.on(8, stage, 1, 24).job()).traffic.bytes_sent, most);
    CHECK(share < 1.001);
    CHECK(share >
          (stage == 3 ? 0.8 : 0.999));  // stage 3 gathers the embedding, the last block and the head once a wave
  }
}

TEST_CASE("fusion cuts collectives and optimizer launches at least fourfold as they run") {
  Trial trial = Trial(tiny_gpt2(0, GENERATE(2, 4))).on(2, GENERATE(1, 2, 3), 3);
  const Result fused = trial.run();
  trial.strategy.tensor_fusion = false;
  const Result unfused = trial.run();
  CHECK(unfused.traffic.collectives >= 4 * fused.traffic.collectives);
  CHECK(unfused.optimizer_launches >= 4 * fused.optimizer_launches);
  CHECK(unfused.optimizer_launches == std::ssize(trial.model->parameters));
}

TEST_CASE("small units share a bucket") {
  CHECK(lay_out(make_gpt2(tiny_gpt2(0, 64)), 2, true).buckets.size() < 12);
  CHECK(lay_out(make_gpt2({}), 2, true).buckets.size() == 13);
}

TEST_CASE("transfers overlap with the passes beside them") {
  Trial trial = large().on(4, 3, 1, 8);
  const bool offload = GENERATE(false, true);
  trial.strategy.offload.optimizer = trial.strategy.offload.parameters = trial.strategy.offload.activations = offload;
  const Job job = trial.job();
  const Program program = compile(training_plan(job));
  for (int block = 1; block < 10; ++block) {
    CAPTURE(offload, block);
    const auto name = [&](const char* before, int offset, const char* after) {
      return before + std::to_string(block + offset) + after;
    };
    CHECK(may_overlap(program, name("gather block ", 1, ""), name("forward block ", 0, " #0")));
    CHECK(may_overlap(program, name("reduce block ", 1, ""), name("backward block ", 0, " #0")));
    CHECK_FALSE(may_overlap(program, name("gather block ", 0, ""), name("forward block ", 0, " #0")));
    if (offload)
      CHECK(may_overlap(program, name("offload gradient of block ", 1, ""), name("backward block ", 0, " #0")));
  }
  CHECK(may_overlap(program, "copy micro-batch 1", "backward head #0"));
}

TEST_CASE("the host updates one slice while the one before is copied back") {
  Trial trial = large().on(2, 2, 1, 2);
  trial.strategy.offload.optimizer = true;
  const Job job = trial.job();
  CHECK(may_overlap(compile(training_plan(job)), "return weights of block 1", "update block 2"));
}

TEST_CASE("the device holds the inputs of two micro-batches at most") {
  const int64_t one = on_device(large().on(1, 3, 2, 2))[Purpose::inputs];
  // Ids, targets, positions, dropout keys, and four columns each for the lists of targets and of read rows. Three of
  // those have an entry more.
  CHECK(one == int64_t{2} * 1024 * (4 + 4 + 4 + 8 + 8 * 4) + 3 * alignment_bytes);
  for (const int accumulation : {2, 3, 16})
    CHECK(on_device(large().on(1, 3, 2, int64_t{2} * accumulation))[Purpose::inputs] == 2 * one);
}

TEST_CASE("halving the micro-batch halves the activations and keeps the losses") {
  const double share = ratio(on_device(large().on(4, 3, 3, 24))[Purpose::activations],
                             on_device(large().on(4, 3, 6, 24))[Purpose::activations]);
  CHECK(std::abs(share - 0.5) < 0.01);
  Trial trial(tiny_gpt2(0.1F));
  trial.samples = std::make_shared<TokenRows>(72, 35, 1);
  const Result six_by_one = trial.on(4, 3, 6, 24).run();
  check_agreement(trial.on(4, 3, 3, 24).run(), six_by_one);
}

TEST_CASE("each recompute level keeps less than the one before") {
  const auto per_block = [](Recompute level, bool offload) {
    const auto bytes = [&](int64_t blocks) {
      Trial trial = large({.blocks = blocks}).on(1, 0, 1, 1);
      std::ranges::fill(trial.strategy.recompute, level);
      trial.strategy.offload.activations = offload;
      return on_device(trial)[Purpose::activations];
    };
    return (bytes(24) - bytes(12)) / 12 / (int64_t{1024} * 768 * 2);  // in tensors of [tokens, width]
  };
  CHECK(per_block(Recompute::none, false) == 16);
  CHECK(per_block(Recompute::activation, false) == 12);
  CHECK(per_block(Recompute::norms, false) == 10);
  CHECK(per_block(Recompute::products, false) == 3);
  CHECK(per_block(Recompute::block, false) == 1);
  CHECK(per_block(Recompute::block, true) == 0);
}

TEST_CASE("one wave of eight sends and fetches what one micro-batch does") {
  Trial trial;
  trial.strategy.offload.optimizer = trial.strategy.offload.parameters = true;
  const int64_t sent = trial.on(2, 3, 1, 2).run().traffic.bytes_sent;
  const int64_t fetched = weight_bytes_from_host(training_plan(trial.job()));
  REQUIRE(fetched > 0);
  CHECK(trial.on(2, 3, 1, 16).run().traffic.bytes_sent > 7 * sent);
  trial.strategy.batch.wave = 8;
  CHECK(trial.run().traffic.bytes_sent == sent);
  CHECK(weight_bytes_from_host(training_plan(trial.job())) == fetched);
}

TEST_CASE("offload moves the state to the host and evaluation has none of it") {
  Trial trial = large().on(2, 3, 1, 4);
  trial.strategy.offload.optimizer = true;
  trial.strategy.offload.parameters = GENERATE(false, true);
  const int64_t shard = trial.model->parameter_count() / 2;
  const MemoryUse training = forecast(trial.job()).memory;
  CHECK(training[Space::device][Purpose::optimizer] == 0);
  CHECK(training[Space::host][Purpose::optimizer] / shard == 12);
  CHECK(training[Space::host][Purpose::gradients] / shard == 4);
  CHECK(training[Space::host][Purpose::parameters] / shard == (trial.strategy.offload.parameters ? 2 : 0));
  const MemoryUse evaluation = forecast(trial.job(0, Mode::evaluate)).memory;
  for (const Space space : {Space::device, Space::host}) {
    CHECK(evaluation[space][Purpose::gradients] + evaluation[space][Purpose::optimizer] == 0);
  }
}

TEST_CASE("with an offloaded optimizer the device's gradients do not grow with depth at any stage") {
  const int ranks = GENERATE(1, 4);
  const int stage = GENERATE(0, 1, 2, 3);
  const auto gradients = [&](int64_t blocks) {
    Trial trial = large({.blocks = blocks}).on(ranks, stage, 1, 12);
    trial.strategy.offload.optimizer = true;
    return on_device(trial)[Purpose::gradients];
  };
  CHECK(gradients(48) == gradients(12));
}

TEST_CASE("GPT-2 774M plans into a device arena of 1 GiB") {
  Trial trial = large({.width = 1280, .inner_width = 5120, .blocks = 36, .heads = 20}).on(GENERATE(1, 2), 3, 1, 4);
  trial.strategy.offload.optimizer = trial.strategy.offload.parameters = true;
  std::ranges::fill(trial.strategy.recompute, Recompute::block);
  CHECK(trial.model->parameter_count() == 774'030'080);
  CHECK(on_device(trial).arena_bytes <= 1 << 30);
}

TEST_CASE("placement wastes little beyond the most that is alive at once") {
  Trial trial = large();
  std::mt19937 random(GENERATE(range(0U, 16U)));
  draw_strategy(trial, random);
  trial.strategy.slice = Strategy{}.slice;
  const Job job = trial.job();
  const Plan plan = training_plan(job);
  std::vector<int64_t> alive(plan.ops.size());
  for (const Buffer& buffer : plan.buffers) {
    for (int op = 0; op < std::ssize(alive) && buffer.space == Space::device; ++op) {
      if (buffer.persistent || (buffer.first_op <= op && op <= buffer.last_op)) alive[op] += buffer.bytes;
    }
  }
  INFO(trial.describe());
  CHECK(ratio(place(plan).memory[Space::device].arena_bytes, std::ranges::max(alive)) < 1.1);
}

}  // namespace shardwise
