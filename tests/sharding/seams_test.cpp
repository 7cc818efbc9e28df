// A layer, loss terms, samples of several rows and an optimizer of the user's own, under every strategy.
#include <numeric>

#include "models/generator.h"
#include "models/prediction_objective.h"
#include "runtime/io/json.h"
#include "sharding/gradient_check.h"
#include "sharding/memory_disk.h"
#include "sharding/thread_ranks.h"
#include "sharding/training/checkpoint.h"
#include "sharding/training/checkpoint_writer.h"
#include "sharding/trial.h"
#include "support/back_end.h"
#include "support/catch.h"
#include "support/folders.h"

namespace shardwise {
namespace {

constexpr int64_t seam_width = 8;
constexpr int64_t seam_vocabulary = 53;

// Splits each token into two rows in fp32, and adds the sum of its output to a term.
class Split final : public Layer {
 public:
  Traits traits(const std::vector<ValueShape>& inputs) const override {
    return {.output = {inputs[0].width / 2, DType::fp32, 2},
            .terms = {{"activations", Divisor::tokens, 0.03}},
            .backward_reads_inputs = false,
            .is_token_wise = true,
            .recomputed_from = Recompute::activation};
  }
  void forward(const Call& call) const override {
    call.pass.kernels.convert(call.output.reshaped(call.inputs[0].rows, call.inputs[0].columns), call.inputs[0]);
    call.pass.add_to_term("activations", call.output);
  }
  void backward(const Call& call) const override {
    const Tensor& dx = call.input_gradients[0];
    for (int64_t i = 0; i < dx.elements(); ++i)
      dx.row<float>()[i] = call.output_gradient.row<float>()[i] + call.pass.term("activations").gradient;
  }
};

// 1 for each row whose number within its token is odd.
class Parity final : public Layer {
 public:
  Traits traits(const std::vector<ValueShape>& /*inputs*/) const override {
    return {.output = {1, DType::int32, 2}, .is_token_wise = true, .recomputed_from = Recompute::norms};
  }
  void forward(const Call& call) const override {
    for (int32_t row = 0; row < call.output.rows; ++row) *call.output.row<int32_t>(row) = row % 2;
  }
  void backward(const Call& /*call*/) const override { FAIL("integers have no gradient"); }
};

// Joins the two rows again, each as tanh(x) times the row of a weight that an integer chooses.
class Join final : public Layer {
 public:
  Traits traits(const std::vector<ValueShape>& inputs) const override {
    return {.output = {2 * inputs[0].width},
            .parameters = {{.name = "weight", .shape = {2, inputs[0].width}, .mean = 1, .deviation = 0.3F, .group = 1}},
            .saved = {inputs[0]},
            .is_token_wise = true,
            .recomputed_from = Recompute::products};
  }
  void forward(const Call& call) const override {
    call.pass.kernels.activate(call.saved[0], call.inputs[0], Activation::tanh);
    for (int64_t i = 0; i < call.output.elements(); ++i)
      call.output.row<float>()[i] = call.saved[0].row<float>()[i] * call.weights[0].row<float>()[weight_of(call, i)];
  }
  void backward(const Call& call) const override {
    for (int64_t i = 0; i < call.saved[0].elements(); ++i) {
      const float y = call.saved[0].row<float>()[i];
      const float dy = call.output_gradient.row<float>()[i];
      if (call.weight_gradients[0]) call.weight_gradients[0].row<float>()[weight_of(call, i)] += dy * y;
      if (call.input_gradients[0])
        call.input_gradients[0].row<float>()[i] = dy * call.weights[0].row<float>()[weight_of(call, i)] * (1 - y * y);
    }
  }

 private:
  static int64_t weight_of(const Call& call, int64_t element) {
    const int64_t width = call.saved[0].columns;
    return *call.inputs[1].row<int32_t>(element / width) * width + element % width;
  }
};

// A pair of rows has the loss (score of the first - score of the second - 1)^2, where a score is the prediction at a
// row's last token.
class PairMargin final : public PredictionObjective {
 public:
  std::string name() const override { return "pairs"; }
  std::vector<Input> inputs() const override { return {}; }
  std::vector<LossTerm> terms() const override { return {{"margin", Divisor::samples}, {"length", Divisor::rows, 0}}; }
  Value predict(UnitGraph& g, Value x) const override {
    return g.linear(g.norm(x, "norm", {1e-5F}), {{"score", 1}}, {.bias = false, .deviation = 0.3F});
  }
  void score(const Scoring& s) const override {
    const MicroBatch& batch = s.pass.batch;
    for (const int32_t row : batch.sample_rows.first(batch.sample_rows.size() - 1)) {
      const std::array ends{batch.row_offsets[row + 1] - 1, batch.row_offsets[row + 2] - 1};
      const float error = *s.predictions.row<float>(ends[0]) - *s.predictions.row<float>(ends[1]) - 1;
      *s.terms[0].row<float>(ends[0]) = error * error;
      for (const int32_t end : ends) {
        *s.terms[1].row<float>(end) = static_cast<float>(*batch.positions.row<int32_t>(end) + 1);
        if (s.gradient) *s.gradient.row<float>(end) = (end == ends[0] ? 2.0F : -2.0F) * error * s.pass.loss_weight;
      }
    }
  }
};

// The first row has 1 to 5 tokens, and the second has 3.
struct Pairs final : Samples {
  explicit Pairs(int64_t its_count) : samples(its_count) {}
  int64_t count() const override { return samples; }
  SampleShape shape(int64_t index) const override {
    return {.tokens = 4 + index % 5, .row_lengths = {1 + index % 5, 3}};
  }
  void read(int64_t index, const NamedTensors& inputs) const override {
    std::mt19937 random(index);
    std::generate_n(inputs["input_ids"].row<int32_t>(), shape(index).tokens,
                    [&] { return random() % seam_vocabulary; });
  }
  int64_t samples;
};

Model embedded() {
  Model model{.inputs = {{"input_ids"}}};
  UnitGraph g(model, {.name = "embedding"}, "", 0.5F);
  g.finish(g.embedding({{"tokens", seam_vocabulary, "input_ids"}}, seam_width));
  return model;
}

Model pair_model() {
  Model model = embedded();
  for (int index = 0; index < 2; ++index) {
    UnitGraph g(model, block_traits(index), fmt::format("{}.", index), 0.4F);
    const Value x = g.input();
    const Value mixed =
        g.attention(g.linear(x, {{"q", seam_width}, {"kv", 2 * seam_width}}, {.bias = false}), {.heads = 2});
    const Value rows = g.layer("split", std::make_shared<Split>(), {g.linear(mixed, {{"in", seam_width}})});
    const Value joined =
        g.layer("join", std::make_shared<Join>(), {rows, g.layer("", std::make_shared<Parity>(), {rows})});
    g.finish(g.linear(joined, {{"out", seam_width}}, {.add = x}));
  }
  model.set_objective(std::make_shared<PairMargin>());
  return model;
}

// Momentum, divided by the root of a running mean of squares that 16 weights share. Group 1 has twice the rate.
class BlockwiseRms final : public Optimizer {
 public:
  std::string name() const override { return "blockwise"; }
  std::vector<OptimizerState> states(std::span<const Parameter* const> /*parameters*/, DType /*type*/) const override {
    return {{"momentum"}, {"squares", DType::fp32, 16}};
  }
  void write_ops(UpdateOps& ops) const override {
    ops.on_host([](const UpdateSlice& slice) {
      for (const ParameterRun& run : slice.runs) {
        const auto rate = static_cast<float>(slice.learning_rate * (1 + run.parameter->group));
        for (int64_t first = run.offset; first < run.offset + run.count; first += 16) {
          const int64_t count = std::min<int64_t>(16, run.offset + run.count - first);
          update_block({slice.master.row<float>() + first, static_cast<size_t>(count)},
                       slice.gradient.row<float>() + first, slice.states[0].row<float>() + first,
                       slice.states[1].row<float>()[first / 16], rate);
        }
      }
    });
  }

  static void update_block(std::span<float> weights, const float* gradient, float* momentum, float& squares,
                           float rate) {
    squares = squares / 2 + std::inner_product(gradient, gradient + weights.size(), gradient, 0.0F);
    for (size_t i = 0; i < weights.size(); ++i) {
      momentum[i] = momentum[i] / 2 + gradient[i];
      weights[i] -= rate * momentum[i] / (std::sqrt(squares) + 0.01F);
    }
  }
};

// One step of it with a rate of 1 takes the gradient off the weights.
class PlainDescent final : public Optimizer {
 public:
  std::string name() const override { return "descent"; }
  std::vector<OptimizerState> states(std::span<const Parameter* const> /*parameters*/, DType /*type*/) const override {
    return {};
  }
  void write_ops(UpdateOps& ops) const override {
    ops.on_host([](const UpdateSlice& slice) {
      for (int64_t i = 0; i < slice.master.columns; ++i)
        slice.master.row<float>()[i] -= static_cast<float>(slice.learning_rate) * slice.gradient.row<float>()[i];
    });
  }
};

Trial pair_trial() {
  Trial trial(pair_model());
  trial.strategy.batch.sequence_length = 8;
  trial.samples = std::make_shared<Pairs>(36);
  trial.held_out = std::make_shared<Pairs>(5);
  trial.optimizer = std::make_shared<BlockwiseRms>();
  return trial;
}

// Takes steps from `first` up to `end` on the trial's ranks, from the checkpoint at `first` if that is above 0, and
// saves the checkpoint at `end`.
void train_between(const Trial& trial, int64_t first, int64_t end, const Path& folder) {
  on_ranks(
      trial.ranks,
      [&](Communicator& communicator) {
        const Job job = trial.job(communicator.rank());
        const auto device = make_test_device(1);
        MemoryDisk disk(forecast(job).memory[Space::disk].arena_bytes);
        Engine engine(job, compile(job), *device, communicator, &disk);
        if (first == 0) {
          engine.load(trial.source);
        } else {
          const Checkpoint checkpoint(folder / std::to_string(first));
          engine.load(checkpoint.master_weights(job.model.parameters));
          engine.load_states(checkpoint.optimizer_states(job.model.parameters, state_names(job.storage)));
        }
        for (int64_t step = first; step < end; ++step)
          engine.train({*trial.samples, 12 * step, 12}, {.learning_rate = 0.01});
        const Path path = folder / std::to_string(end);
        CheckpointWriter writer(path, engine, communicator, {.exported_name = std::identity{}},
                                {.locate = [&] { return Path(path); }, .when_safe = [] {}, .when_agreed = [] {}});
        while (!writer.advance()) {
        }
      },
      trial.hosts());
}

// Adds to each token the input of the token before it.
class TokenShift final : public Layer {
 public:
  Traits traits(const std::vector<ValueShape>& inputs) const override { return {.output = inputs[0]}; }
  void forward(const Call& call) const override {
    if (!call.state->has_value()) *call.state = std::vector<float>(seam_width);
    auto& before = std::any_cast<std::vector<float>&>(*call.state);
    for (int64_t i = 0; i < call.output.elements(); ++i) {
      const float x = call.inputs[0].row<float>()[i];
      call.output.row<float>()[i] = x + std::exchange(before[i % seam_width], x);
    }
  }
  void backward(const Call& /*call*/) const override { FAIL("it only generates"); }
};

}  // namespace

TEST_CASE("own layers and a loss over pairs of rows have the right gradients, also with parts frozen") {
  CHECK(check_gradients(pair_model(), Pairs(2)).empty());
  for (int seed = 0; seed < draws(8); ++seed) {
    std::mt19937 random(seed);
    const Model model = pair_model();
    const std::vector<std::string> faults = check_gradients(tuned(model, draw_tuning(model, random)), Pairs(2));
    CAPTURE(seed, faults);
    CHECK(faults.empty());
  }
}

TEST_CASE("each term is divided by its own count, and the loss is their weighted sum") {
  Trial trial = pair_trial();
  const Job job = trial.on(1, 0, 4).job();
  const auto device = make_test_device(1);
  const auto alone = make_single_rank_communicator();
  Engine engine(job, compile(job), *device, *alone);
  engine.load(trial.source);
  const Outcome evaluated = engine.evaluate(Pairs(10));
  REQUIRE(evaluated.terms.size() == 3);
  CHECK(evaluated.targets == 10);
  CHECK(evaluated.terms[1] == 3);  // rows of 1 to 5 tokens, and as many of 3
  CHECK(std::abs(evaluated.terms[2]) > 0.01);
  CHECK(evaluated.loss == evaluated.terms[0] + 0.03 * evaluated.terms[2]);

  trial.strategy.recompute = {Recompute::block, Recompute::block};
  const Job recomputing = trial.job();
  Engine other(recomputing, compile(recomputing), *device, *alone);
  other.load(trial.source);
  CHECK(other.train({*trial.samples, 0, 10}, {}).terms == evaluated.terms);
  other.finish();
}

TEST_CASE("own layers, terms and optimizers train alike under every strategy") {
  Trial trial = pair_trial();
  const Result plain = trial.run();
  trial.strategy.reproducible = true;
  const Result in_order = trial.on(1, 0, 1).run();
  for (int seed = 0; seed < draws(40); ++seed) {
    std::mt19937 random(seed);
    draw_strategy(trial, random);
    trial.strategy.reproducible = seed % 2 == 0;
    INFO(trial.describe());
    const Result result = trial.run();
    check_agreement(result, plain);
    CHECK(result.traffic == forecast(trial.job()).traffic);
    const Strategy& s = trial.strategy;
    if (s.reproducible && s.batch.micro_batch == 1 && s.tile_tokens == 0) CHECK(result.same_bits(in_order));
  }
}

TEST_CASE("a plain loop gets the gradient unscaled and clipped, and is spared a skipped step") {
  Trial trial(tiny_gpt2());
  trial.optimizer = std::make_shared<PlainDescent>();
  trial.samples = std::make_shared<TokenRows>(12, 9, 1);
  const auto weights_after = [&](double rate, double loss_scale) {
    trial.settings = {
        .schedule = {.peak = rate}, .loss_scaling = {.initial = loss_scale, .dynamic = true}, .clip_norm = 0.25};
    return trial.on(2, 3, 2).run().weights;
  };
  const std::vector<float> start = weights_after(0, 1);
  const std::vector<float> moved = weights_after(1, 1024);
  double squares = 0;
  for (size_t i = 0; i < start.size(); ++i) squares += std::pow(moved[i] - start[i], 2);
  CHECK(std::abs(std::sqrt(squares) - 0.25) < 1e-4);
  CHECK((weights_after(1, 1e45) == start));

  trial.strategy.precision.master_type = DType::bf16;
  check_mentions(refusal_of([&] { forecast(trial.job()); }), {"master weights in fp32"});
}

TEST_CASE("an own optimizer's states, of any block size, resume under any other strategy") {
  Trial trial = pair_trial();
  trial.strategy.reproducible = true;
  const auto weights_in = [&](const Path& folder) {
    std::vector<float> all;
    const WeightSource source = Checkpoint(folder).master_weights(trial.model->parameters);
    for (int index = 0; index < std::ssize(trial.model->parameters); ++index) {
      read_in_runs(source, index, trial.model->parameters[index].elements(),
                   [&](int, int64_t, std::span<const float> run) { all.insert(all.end(), run.begin(), run.end()); });
    }
    return all;
  };
  const Scratch undisturbed;
  train_between(trial.on(1, 0, 1), 0, 3, undisturbed.path());
  for (int seed = 0; seed < draws(8); ++seed) {
    const Scratch scratch;
    std::mt19937 random(seed);
    for (const int64_t first : {0, 1, 2}) {
      draw_strategy(trial, random);
      trial.on(trial.ranks, trial.strategy.stage, 1).strategy.tile_tokens = 0;
      train_between(trial, first, first + 1, scratch.path());
    }
    CAPTURE(seed);
    CHECK((weights_in(scratch.path() / "3") == weights_in(undisturbed.path() / "3")));
  }
  trial.optimizer = make_adamw();
  check_mentions(refusal_of([&] { train_between(trial.on(1, 0, 12), 3, 4, undisturbed.path()); }),
                 {"another optimizer", "first_moment"});
}

TEST_CASE("an exception from one rank's sample is thrown on every rank") {
  struct Unreadable final : Samples {
    int64_t count() const override { return rows.count(); }
    SampleShape shape(int64_t index) const override { return rows.shape(index); }
    void read(int64_t index, const NamedTensors& inputs) const override {
      if (index == bad) throw std::runtime_error("the sample is on fire");
      rows.read(index, inputs);
    }
    TokenRows rows{36, 9, 1};
    int64_t bad = 0;
  };
  for (int seed = 0; seed < draws(24); ++seed) {
    std::mt19937 random(seed);
    Trial trial;
    draw_strategy(trial, random);
    Unreadable samples;
    samples.bad = static_cast<int64_t>(random() % 36);
    std::atomic<int> throwing = 0;
    on_ranks(
        trial.ranks,
        [&](Communicator& communicator) {
          const Job job = trial.job(communicator.rank());
          const auto device = make_test_device(1);
          MemoryDisk disk(forecast(job).memory[Space::disk].arena_bytes);
          Engine engine(job, compile(job), *device, communicator, &disk);
          engine.load(trial.source);
          try {
            run_training_loop(engine, samples, nullptr, trial.settings, {});
          } catch (const std::runtime_error& error) {
            if (std::string_view(error.what()).starts_with("the sample is on fire")) ++throwing;
          }
        },
        trial.hosts());
    INFO(trial.describe());
    CHECK(throwing == trial.ranks);
  }
}

TEST_CASE("a unit that does not check for absent gradients is refused before it gets one") {
  struct Careless final : Unit {
    using Unit::Unit;
    void lay_out(Storage& /*storage*/) const override {}
    double flops_per_token(Phase /*phase*/, Recompute /*level*/, int64_t /*row_length*/) const override { return 0; }
    void forward(Pass& /*pass*/) const override {}
    void backward(Pass& /*pass*/) const override {}
  };
  Model model = embedded();
  model.units.push_back(std::make_shared<Careless>(Unit::Traits{"careless", {model.add_parameter({"own", {4}})}}));
  CHECK(forecast(Trial(model).job()).plan_bytes > 0);
  check_mentions(refusal_of([&] { forecast(Trial(tuned(model, {.frozen = {"own"}})).job()); }),
                 {"careless", "a frozen parameter", "skips_absent_gradients"});
  check_mentions(refusal_of([&] { forecast(Trial(tuned(model, {.frozen = {"tokens.weight"}})).job()); }),
                 {"its input"});
}

TEST_CASE("each layer of a unit keeps its own state while text is generated") {
  Model model = embedded();
  UnitGraph g(model, block_traits(0), "", 0.4F);
  Value x = g.input();
  for (const char* name : {"first", "second"})
    x = g.attention(g.linear(g.layer("", std::make_shared<TokenShift>(), {x}), {{name, 3 * seam_width}}), {.heads = 2});
  g.finish(g.linear(x, {{"out", seam_width}}));
  add_language_head(model, "norm", {1e-5F}, /*tied=*/true);

  const std::vector<int32_t> text{5, 9, 2, 40, 7};
  const auto generator = [&] { return Generator(model, fresh_weights(model, 1), DType::fp32, seam_vocabulary, 1); };
  const std::vector<float> at_once = generator().feed(text);
  Generator one_by_one = generator();
  std::vector<float> logits;
  for (const int32_t& token : text) logits = one_by_one.feed({&token, 1});
  CHECK(largest_difference(logits, at_once) < 1e-5);
  CHECK(largest_difference(generator().feed(std::span(text).last(1)), at_once) > 1e-2);
}

TEST_CASE("QK-norm as a layer of its own trains as it does when it is fused into RoPE") {
  const auto trained = [](bool fused) {
    Model model = embedded();
    UnitGraph g(model, block_traits(0), "", 0.4F);
    const QkNorm norm{"q_norm", "k_norm", {1e-5F, /*rms=*/true}};
    Value qkv = g.linear(g.input(), {{"qkv", 2 * seam_width}});
    if (!fused) qkv = g.qk_norm(qkv, 2, 1, norm);
    qkv = g.rope(qkv, {2, 1, {{1, 0.1F}}, fused ? std::optional(norm) : std::nullopt});
    g.finish(g.linear(g.attention(qkv, {.heads = 2, .key_heads = 1}), {{"out", seam_width}}));
    add_language_head(model, "norm", {1e-5F}, /*tied=*/true);
    Trial trial(model);
    trial.strategy.batch.sequence_length = 7;
    trial.strategy.recompute = {Recompute::products};
    trial.samples = trial.held_out = std::make_shared<TokenRows>(24, 7, 1);
    return trial.run();
  };
  CHECK(trained(false).same_bits(trained(true)));
}

}  // namespace shardwise
