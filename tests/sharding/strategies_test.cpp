// Whatever the strategy, a run is that of one rank at stage 0 on whole batches. That run is held against PyTorch
// in e2e/reference_test.cpp.
#include "runtime/cpu/cpu_device.h"
#include "sharding/thread_ranks.h"
#include "sharding/trial.h"
#include "support/catch.h"

namespace shardwise {

TEST_CASE("every drawn strategy agrees with the plain run") {
  const DType type = GENERATE(DType::fp32, DType::bf16, DType::fp16);
  Trial trial(tiny_gpt2(0.1F));
  trial.strategy.precision.type = trial.strategy.precision.communication_type = type;
  if (type == DType::fp16) trial.settings.loss_scaling = {.initial = 256};
  const Result plain = trial.run();
  REQUIRE(std::ranges::count(plain.skipped, true) == 0);
  std::mt19937 random(static_cast<int>(type));
  for (int draw = 0; draw < draws(type == DType::fp32 ? 60 : 25); ++draw) {
    draw_strategy(trial, random);
    INFO(trial.describe());
    const Result result = trial.run();
    check_agreement(result, plain, type);
    const Forecast planned = forecast(trial.job());
    CHECK(result.traffic == planned.traffic);
    CHECK(result.bytes_leaving_host == planned.bytes_leaving_host);
  }
}

TEST_CASE("one seed gives one run in every layout") {
  const Result plain = Trial().run();
  constexpr int layouts = 4 * 4 * 2;
  for (int draw = 0; draw < draws(layouts); ++draw) {
    const int layout = draw * 13 % layouts;  // in an order whose first quarter has every value of each choice
    const int ranks = 1 + layout / 8;
    for (const int micro_batch : {1, 2, 3, 4, 6, 12}) {
      if (12 % (ranks * micro_batch) != 0) continue;
      Trial trial = Trial().on(ranks, layout % 4, micro_batch);
      trial.strategy.offload.optimizer = layout / 4 % 2 == 1;
      INFO(trial.describe());
      check_agreement(trial.run(), plain);
    }
  }
}

TEST_CASE("fresh weights are the same on any number of ranks") {
  Trial trial;
  trial.settings.schedule.peak = 0;
  const Result whole = trial.run();
  CHECK((trial.on(GENERATE(2, 3, 4), 3, 1).run().weights == whole.weights));
}

TEST_CASE("the loss is the sum over targets divided by their number") {
  Trial trial;
  const auto rows = std::make_shared<TokenRows>(2, 1, 0);
  rows->ids = {{5, 9}, std::vector(30, 7)};
  rows->targets = {{1, 2}, std::vector(30, 3)};
  const auto first_loss = [&](int64_t row) {
    const auto part = std::make_shared<TokenRows>(*rows);
    part->ids = {rows->ids[row]};
    part->targets = {rows->targets[row]};
    trial.samples = part;
    return trial.on(1, 0, 1, 1).run().losses[0];
  };
  const double expected = (2 * first_loss(0) + 30 * first_loss(1)) / 32;
  trial.samples = rows;
  const Result fail_together = trial.on(1, 0, 2, 2).run();
  CHECK(std::abs(fail_together.losses[0] - expected) < 1e-6);
  check_agreement(trial.on(1, 3, 1, 2).run(), fail_together);
  check_agreement(trial.on(2, 3, 1, 2).run(), fail_together);
}

TEST_CASE("a short last step is divided by its own count") {
  Trial trial;
  trial.settings.schedule.peak = 0;  // so that step 3 starts from the first weights
  const auto rows = std::make_shared<TokenRows>(10, 20, 3);
  trial.samples = rows;
  const Result run = trial.on(GENERATE(1, 2, 4), GENERATE(1, 3), 1, 4).run();
  rows->ids.erase(rows->ids.begin(), rows->ids.begin() + 8);
  rows->targets.erase(rows->targets.begin(), rows->targets.begin() + 8);
  const Result tail = trial.on(1, 0, 2, 2).run();
  REQUIRE(run.norms.size() == 3);
  CHECK(std::abs(run.losses[2] - tail.losses[0]) < 1e-6);
  CHECK(relative_error(run.norms[2], tail.norms[0]) < 1e-5);
}

TEST_CASE("recompute and activation offload change no bit with dropout on") {
  Trial trial = Trial(tiny_gpt2(0.5F)).on(2, 3, 2);
  trial.strategy.precision.type = trial.strategy.precision.communication_type =
      GENERATE(DType::fp32, DType::bf16, DType::fp16);
  const Result kept = trial.run();
  for (int level = 1; level <= 5; ++level) {
    for (size_t block = 0; block < 4; ++block)
      trial.strategy.recompute[block] = static_cast<Recompute>(level <= 4 ? level : 4 - block);
    trial.strategy.offload.activations = level % 2 == 0;
    INFO(trial.describe());
    CHECK(trial.run().same_bits(kept));
  }
}

TEST_CASE("offload and threads change no bit") {
  Trial trial = Trial(tiny_gpt2(0.1F)).on(3, GENERATE(0, 1, 2, 3), 2);
  trial.strategy.precision.type = trial.strategy.precision.communication_type = DType::bf16;
  const Result resident = trial.run();
  trial.threads = 3;
  trial.strategy.offload.optimizer = true;
  trial.strategy.offload.parameters = trial.strategy.stage == 3;
  CHECK(trial.run().same_bits(resident));
}

TEST_CASE("the gradient with dropout is the derivative of the loss") {
  // With a huge epsilon and no momentum, Adam's step is the gradient itself.
  Trial trial(tiny_gpt2(0.3F, 2));
  trial.samples = std::make_shared<TokenRows>(12, 35, 1);
  trial.optimizer = make_adamw({.beta1 = 0, .beta2 = 0, .epsilon = 1e8});
  trial.settings = {.schedule = {.peak = 0}, .clip_norm = 0};
  const std::vector<float> start = trial.run().weights;
  trial.settings.schedule.peak = 1e8;
  const std::vector<float> stepped = trial.run().weights;

  const WeightSource fresh = trial.source;
  int64_t offset = 0;
  for (int moved = 0; moved < std::ssize(trial.model->parameters);
       offset += trial.model->parameters[moved++].elements()) {
    const auto gradient = [&](int64_t i) { return start[offset + i] - stepped[offset + i]; };
    double squares = 0;
    for (int64_t i = 0; i < trial.model->parameters[moved].elements(); ++i) squares += gradient(i) * gradient(i);
    const auto loss_along_gradient = [&](double distance) {
      trial.source = [&](int parameter, int64_t first, std::span<float> values) {
        fresh(parameter, first, values);
        for (int64_t i = 0; i < std::ssize(values) && parameter == moved; ++i) {
          values[i] += static_cast<float>(distance * gradient(first + i) / std::sqrt(squares));
        }
      };
      return trial.run().losses[0];
    };
    INFO(trial.model->parameters[moved].name);
    CHECK(relative_error((loss_along_gradient(0.01) - loss_along_gradient(-0.01)) / 0.02, std::sqrt(squares)) < 2e-3);
  }
}

TEST_CASE("dropout follows the seed and the sample and is off in evaluation") {
  Trial trial(tiny_gpt2(0.3F));
  trial.settings.schedule.peak = 0;
  const auto rows = std::make_shared<TokenRows>(2, 35, 1);
  rows->ids[1] = rows->ids[0];
  rows->targets[1] = rows->targets[0];
  trial.samples = trial.held_out = rows;
  const Result first = trial.on(1, 0, 1, 1).run();
  trial.settings.seed = 43;
  const Result second = trial.run();
  CHECK(first.losses[0] != first.losses[1]);
  CHECK(first.losses[0] != second.losses[0]);
  Trial without;
  without.samples = rows;
  CHECK(std::abs(first.losses[2] - without.on(1, 0, 1, 1).run().losses[0]) < 1e-6);
}

TEST_CASE("the chunks of the head add up to the whole") {
  Gpt2Config config = tiny_gpt2(0, 1);
  config.context = 200;
  const Result chunked = Trial(config).run();  // about 1,200 tokens in a micro-batch
  check_agreement(Trial(config).on(1, 0, 1).run(), chunked);
}

TEST_CASE("samples without targets") {
  Trial trial;
  const auto rows = std::make_shared<TokenRows>(12, 20, 4);
  // Step 1 lacks them in one micro-batch, step 2 on one rank, and step 3 altogether.
  for (const int row : {0, 5, 7, 8, 9, 10, 11}) std::ranges::fill(rows->targets[row], no_target);
  trial.samples = rows;
  const Result sharded = trial.on(2, GENERATE(0, 1, 2, 3), 1, 4).run();
  CHECK(sharded.skipped == std::vector{false, false, true});
  CHECK(sharded.norms[2] == 0);

  rows->ids.resize(8);
  const Result two_steps = trial.on(1, 0, 4, 4).run();
  CHECK(largest_difference(sharded.weights, two_steps.weights) < 1e-4);
  CHECK(std::abs(sharded.losses[1] - two_steps.losses[1]) < 2e-5);
}

TEST_CASE("an evaluation counts each sample once however few there are") {
  const TokenRows rows(GENERATE(5, 1), 30, 6);
  Trial trial;
  const auto loss = [&] {
    double result = 0;
    on_ranks(trial.ranks, [&](Communicator& communicator) {
      const Job job = trial.job(communicator.rank(), Mode::evaluate);
      const auto device = make_cpu_device(1);
      Engine engine(job, compile(job), *device, communicator);
      engine.load(trial.source);
      const Outcome outcome = engine.evaluate(rows);
      if (communicator.rank() + 1 == trial.ranks) result = outcome.loss;
    });
    return result;
  };
  const double alone = loss();
  for (int stage = 0; stage <= 3; ++stage) {
    trial.on(4, stage, 1).strategy.batch.wave = 1 + stage % 2;
    trial.strategy.offload.parameters = stage == 3;
    CHECK(std::abs(loss() - alone) < 1e-6);
  }
}

TEST_CASE("evaluating before and between steps changes no bit of the training") {
  Trial trial(tiny_gpt2(0.1F));
  std::mt19937 random(GENERATE(range(0U, 8U)));
  draw_strategy(trial, random);
  INFO(trial.describe());
  const Result alone = trial.run();
  trial.settings.eval_on_start = true;
  trial.settings.eval_steps = 1;
  CHECK(trial.run().same_bits(alone));
}

TEST_CASE("a rank asks only for its own share of the weights") {
  Trial trial = Trial().on(4, GENERATE(1, 2, 3), 1);
  std::atomic<int64_t> elements = 0;
  trial.source = [&, fresh = trial.source](int parameter, int64_t first, std::span<float> values) {
    elements += std::ssize(values);
    fresh(parameter, first, values);
  };
  trial.run();
  CHECK(elements == trial.model->parameter_count());
}

TEST_CASE("ranks that planned different collectives are refused") {
  const Trial trial = Trial().on(2, 3, 1);
  const auto start = [&](Communicator& communicator) {
    const Job job = Trial(trial).on(2, 2 + communicator.rank(), 1).job(communicator.rank());
    const auto device = make_cpu_device(1);
    Engine(job, compile(job), *device, communicator).load(trial.source);
  };
  CHECK_THROWS_AS(on_ranks(2, start), SharedError);
}

}  // namespace shardwise
