// Sums, norms and skips, on a model whose gradient is its input.
#include "sharding/trial.h"
#include "support/catch.h"

namespace shardwise {
namespace {

class Probe final : public Unit {
 public:
  explicit Probe(const Traits& traits = {.name = "probe", .parameters = {0}}) : Unit(traits) {}
  void lay_out(Storage& /*storage*/) const override {}
  double flops_per_token(Phase /*phase*/, Recompute /*level*/, int64_t /*row_length*/) const override { return 0; }
  void forward(Pass& /*pass*/) const override {}
  void backward(Pass& pass) const override {
    pass.kernels.add_column_sums(pass.gradients[0], pass.batch.inputs["term"]);
  }
};

struct Terms final : Samples {
  int64_t count() const override { return std::ssize(terms); }
  SampleShape shape(int64_t /*index*/) const override { return {1, 1}; }
  void read(int64_t index, const NamedTensors& inputs) const override {
    std::ranges::copy(terms[index], inputs["term"].row<float>());
  }

  std::vector<std::vector<float>> terms;
};

// One vector of weights, all 1. Adam is set so that a step subtracts the clipped gradient.
struct ProbeTrial : Trial {
  ProbeTrial(int64_t width, int64_t sample_count, DType type) : Trial(make_model(width)) {
    given->terms.assign(sample_count, std::vector<float>(width));
    samples = given;
    strategy.precision.type = strategy.precision.communication_type = type;
    optimizer = make_adamw({.beta1 = 0, .beta2 = 0, .epsilon = 0x1p40});
    settings = {.schedule = {.peak = 0x1p40}, .clip_norm = 0};
  }
  static Model make_model(int64_t width) {
    Model probe{.parameters = {{.name = "weight", .shape = {width}, .mean = 1}},
                .inputs = {{"term", DType::fp32, width}}};
    probe.units.push_back(std::make_unique<Probe>());
    return probe;
  }
  std::vector<float>& term(int64_t sample) const { return given->terms[sample]; }

  std::shared_ptr<Terms> given = std::make_shared<Terms>();
};

std::string shared_error_of(const Trial& trial) {
  try {
    trial.run();
  } catch (const SharedError& error) {
    return error.bad_input() ? "(bad input)" : error.what();
  }
  return "(the run ended well)";
}

}  // namespace

TEST_CASE("small gradients are not lost in bf16") {
  const int ranks = GENERATE(1, 2);
  ProbeTrial trial(3, int64_t{257} * ranks, DType::bf16);
  trial.on(ranks, GENERATE(0, 1, 2, 3), 1, int64_t{257} * ranks).strategy.offload.optimizer = GENERATE(false, true);
  for (int64_t micro_batch = 0; micro_batch < 257; ++micro_batch)
    trial.term(micro_batch * ranks)[1] = micro_batch == 0 ? 1 : 0x1p-9F;
  CHECK(trial.run().norms[0] == 1.5);
}

TEST_CASE("small updates are not lost in bf16") {
  ProbeTrial trial(3, 1000, DType::bf16);
  trial.on(1, 3, 1, 1).settings = {.schedule = {.peak = 1e-5}};
  trial.optimizer = make_adamw({});
  for (int sample = 0; sample < 1000; ++sample) trial.term(sample)[0] = -0.5F;
  CHECK(std::abs(trial.run().weights[0] - 1.01) < 1e-4);
}

TEST_CASE("each rank's term is rounded once and the sum never") {
  ProbeTrial trial(3, 3, DType::bf16);
  trial.on(3, GENERATE(0, 1, 2, 3), 1, 3);
  trial.term(0)[0] = 1 + 0x1p-10F;  // the owner's own
  trial.term(1)[0] = trial.term(2)[0] = 0x1p-9F;
  CHECK(trial.run().norms[0] == 1 + 0x1p-8);
  trial.strategy.precision.communication_type = DType::fp32;
  CHECK(trial.run().norms[0] == 1 + 0x1p-8 + 0x1p-10);
}

TEST_CASE("the norm covers every shard once") {
  const DType type = GENERATE(DType::fp32, DType::fp16);
  const float scale = type == DType::fp16 ? 1024 : 1;
  ProbeTrial trial(128, 2, type);
  trial.on(2, GENERATE(0, 1, 2, 3), 1, 2).strategy.offload.optimizer = GENERATE(false, true);
  trial.settings.clip_norm = 1;
  trial.settings.loss_scaling.initial = scale;
  trial.term(1)[0] = 3 * scale;
  trial.term(0)[127] = 4 * scale;
  const Result result = trial.run();
  CHECK(result.norms[0] == 5);
  CHECK(std::abs(result.weights[0] - (1 - 0.6)) < 1e-6);
  CHECK(std::abs(result.weights[127] - (1 - 0.8)) < 1e-6);
}

TEST_CASE("one infinity makes every rank skip and leaves no trace") {
  const DType type = GENERATE(DType::fp32, DType::bf16, DType::fp16);
  ProbeTrial trial(128, 6, type);
  trial.on(2, GENERATE(0, 1, 2, 3), 1, 2).strategy.offload.optimizer = GENERATE(false, true);
  trial.settings = {
      .schedule = {.shape = LearningRateSchedule::Shape::warmup, .peak = 0.1, .start = 0.01, .warmup_steps = 2}};
  for (int sample = 0; sample < 6; ++sample) std::ranges::fill(trial.term(sample), 2 - sample);
  trial.term(2)[100] = INFINITY;
  const Result result = trial.run();
  CHECK(result.skipped == std::vector{false, true, false});

  // Moments, Adam's count of steps and the schedule would all show in the next update.
  trial.given->terms.erase(trial.given->terms.begin() + 2, trial.given->terms.begin() + 4);
  CHECK((trial.run().weights == result.weights));
}

TEST_CASE("an overflow of fp16 in the exchange lowers the loss scale") {
  ProbeTrial trial(3, 8, DType::fp16);
  trial.on(2, 2, 1, 2).settings.loss_scaling = {.initial = 1024, .dynamic = true};
  trial.term(1)[0] = trial.term(3)[0] = 70000;
  const Result result = trial.run();
  CHECK(result.skipped == std::vector{true, true, false, false});
  CHECK(result.loss_scales == std::vector<double>{1024, 1024, 512, 512});
}

TEST_CASE("a run that only skips ends with an error") {
  ProbeTrial trial(3, 20, DType::fp16);
  trial.on(2, 3, 1, 2);
  for (int sample = 0; sample < 20; ++sample) trial.term(sample)[0] = NAN;
  check_mentions(shared_error_of(trial), {"step 10", "not finite in any step"});
  trial.settings.max_skipped_steps = 7;
  check_mentions(shared_error_of(trial), {"step 7", "max_skipped_steps"});
  trial.settings.loss_scaling = {.initial = 4, .dynamic = true};
  check_mentions(shared_error_of(trial), {"step 4", "min_loss_scale"});
}

TEST_CASE("a matrix that its unit could overwrite, but does not write, has no gradient") {
  ProbeTrial trial(3, 12, DType::fp32);
  Model model = ProbeTrial::make_model(3);
  model.add_parameter({.name = "unused", .shape = {8, 8}, .mean = 1});
  model.units[0] =
      std::make_unique<Probe>(Unit::Traits{.name = "probe", .parameters = {0, 1}, .overwrites_gradients = true});
  trial.source = [](int, int64_t, std::span<float> values) { std::ranges::fill(values, 1); };
  trial.model = std::make_shared<Model>(std::move(model));
  trial.on(GENERATE(1, 2), GENERATE(0, 3), 1, 4);
  for (int sample = 0; sample < 12; ++sample) trial.term(sample)[0] = 1;
  CHECK(trial.run().norms == std::vector<double>{4, 4, 4});
}

TEST_CASE("three elements on four ranks") {
  ProbeTrial trial(3, 4, DType::fp32);
  trial.on(4, GENERATE(0, 1, 2, 3), 1, 4).settings.clip_norm = 1.5;
  trial.strategy.offload.optimizer = GENERATE(false, true);
  trial.term(1) = {1, 0, 0};
  trial.term(3) = {0, 2, -2};
  const Result result = trial.run();
  CHECK(result.norms[0] == 3);
  CHECK(largest_difference(result.weights, std::vector{0.5, 0.0, 2.0}) < 1e-6);
}

}  // namespace shardwise
