// Models that are no transformers: from one unit up, of changing widths, with units that have no weights, and weights
// that any units share.
#include "sharding/gradient_check.h"
#include "sharding/planner/planner.h"
#include "sharding/trial.h"
#include "support/catch.h"

namespace shardwise {
namespace {

constexpr int64_t narrow_width = 5;
constexpr int64_t wide_width = 12;
constexpr int64_t longest = 7;

struct Features final : Samples {
  explicit Features(int64_t its_count) : samples(its_count) {}

  int64_t count() const override { return samples; }
  SampleShape shape(int64_t index) const override { return {1 + index % longest, 1 + index % longest}; }
  void read(int64_t index, const NamedTensors& inputs) const override {
    std::mt19937 random(index);
    for (int64_t token = 0; token < shape(index).tokens; ++token) {
      std::generate_n(inputs["features"].row<float>(token), narrow_width,
                      [&] { return std::normal_distribution<float>()(random); });
      *inputs["targets"].row<int32_t>(token) = static_cast<int32_t>(random() % narrow_width);
    }
  }

  int64_t samples;
};

// silu(input W), or silu(input) without a weight. The last one, which has no output, takes the loss in place of silu.
class Link final : public Unit {
 public:
  Link(const Traits& traits, int64_t width) : Unit(traits), width_(width) {}

  void lay_out(Storage& storage) const override { carve(storage); }
  double flops_per_token(Phase /*phase*/, Recompute /*level*/, int64_t /*row_length*/) const override { return 1; }

  void forward(Pass& pass) const override { run(pass, carve(pass.storage), /*builds=*/true); }
  void backward(Pass& pass) const override {
    const Tensors t = carve(pass.storage);
    run(pass, t, is_last() || pass.storage.rebuilds(Recompute::products));
    if (!is_last()) {
      pass.kernels.convert(t.gradient, pass.output_gradient);
      pass.kernels.activate_backward(t.gradient, t.product, Activation::silu);
    }
    if (pass.weights.empty()) {
      if (pass.input_gradient) pass.kernels.convert(pass.input_gradient, t.gradient);
      return;
    }
    if (pass.gradients[0]) {
      pass.kernels.matmul(pass.gradients[0], input(pass), t.gradient,
                          {.transpose_a = true, .accumulate = pass.accumulates(0)});
    }
    if (pass.input_gradient)
      pass.kernels.matmul(pass.input_gradient, t.gradient, pass.weights[0], {.transpose_b = true});
  }

 private:
  struct Tensors {
    Tensor product, gradient, losses;
  };
  Tensors carve(Storage& s) const {
    return {s.home(Recompute::products).take(s.type, s.tokens, width_), s.scratch.take(s.type, s.tokens, width_),
            s.scratch.take(DType::fp32, s.tokens, 1)};
  }
  bool is_last() const { return traits().output_width == 0; }
  static Tensor input(const Pass& pass) { return pass.input ? pass.input : pass.batch.inputs["features"]; }

  void run(Pass& pass, const Tensors& t, bool builds) const {
    if (builds && pass.weights.empty()) pass.kernels.convert(t.product, input(pass));
    if (builds && !pass.weights.empty()) pass.kernels.matmul(t.product, input(pass), pass.weights[0], {});
    if (pass.output) pass.kernels.activate(pass.output, t.product, Activation::silu);
    if (!is_last()) return;
    pass.kernels.cross_entropy(t.losses, t.gradient, t.product, pass.batch.inputs["targets"], pass.loss_weight);
    pass.kernels.add_sum(pass.loss, t.losses);
  }

  int64_t width_;
};

Model draw_chain(int length, std::mt19937& random) {
  Model model{.inputs = {{"features", DType::fp32, narrow_width}, {"targets"}}};
  int64_t width = narrow_width;
  for (int place = 0; place < length; ++place) {
    const bool last = place + 1 == length;
    Unit::Traits traits{.name = "link " + std::to_string(place),
                        .is_block = random() % 2 == 0,
                        .overwrites_gradients = random() % 3 > 0,
                        .skips_absent_gradients = true};
    if (random() % 4 > 0 || (last && model.parameters.empty())) {
      const std::vector shape{width, random() % 2 == 0 ? narrow_width : wide_width};
      const auto tied = std::ranges::find(model.parameters, shape, &Parameter::shape);
      traits.parameters = {tied != model.parameters.end() && random() % 4 > 0
                               ? static_cast<int>(tied - model.parameters.begin())
                               : model.add_parameter({.name = traits.name, .shape = shape, .deviation = 0.6F})};
      width = shape.back();
    }
    traits.output_width = last ? 0 : width;
    model.units.push_back(std::make_unique<Link>(traits, width));
  }
  return model;
}

}  // namespace

TEST_CASE("a drawn chain of units trains alike under every strategy") {
  for (int seed = 0; seed < draws(45, /*one_in=*/8); ++seed) {
    INFO("seed " << seed);
    std::mt19937 random(seed);
    Trial trial(draw_chain(1 + seed % 9, random));
    if (seed % 4 == 3) trial.tune(draw_tuning(*trial.model, random));
    trial.strategy.batch.sequence_length = longest;
    trial.samples = std::make_shared<Features>(31);
    trial.held_out = std::make_shared<Features>(5);
    CHECK(check_gradients(*trial.model, *trial.samples).empty());
    const Result plain = trial.run();
    trial.strategy.reproducible = true;
    const Result in_order = trial.on(1, 0, 1).run();
    for (int draw = 0; draw < 6; ++draw) {
      draw_strategy(trial, random);
      trial.strategy.reproducible = draw % 2 == 0;
      INFO(trial.describe());
      const Result result = trial.run();
      check_agreement(result, plain);
      CHECK(result.traffic == forecast(trial.job()).traffic);
      if (trial.strategy.reproducible && trial.strategy.batch.micro_batch == 1) CHECK(result.same_bits(in_order));
    }

    const SearchSpace search_space = SearchSpace::everything(trial.model->block_count());
    const Machine machine{.flops_per_s = {{DType::fp32, 1e9}},
                          .memory_bytes_per_s = 1e9,
                          .core_bytes_per_s = 1e9,
                          .host_link = {1e9, 1e-6},
                          .interconnect = {1e9, 1e-6}};
    const int64_t workspace = trial.job().workspace_bytes;
    const int64_t limit = forecast(trial.job()).memory[Space::device].arena_bytes;
    const std::vector<Choice> choices =
        choose_strategy({trial.job(), search_space, {limit}, {machine, DType::fp32, trial.ranks}, [=](const Strategy&) {
                           return workspace;
                         }});
    REQUIRE_FALSE(choices.empty());
    trial.strategy = choices.front().strategy;
    check_agreement(trial.run(), plain);
  }
}

}  // namespace shardwise
