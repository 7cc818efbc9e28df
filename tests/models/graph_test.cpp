// The unit graph: against blocks that were written by hand, and on random graphs against finite differences.
#include <cstring>
#include <random>

#include "models/graph/graph_unit.h"
#include "models/recorded_pass.h"
#include "models/unit_graph.h"
#include "sharding/gradient_check.h"
#include "sharding/trial.h"
#include "support/catch.h"
#include "support/folders.h"

namespace shardwise {
namespace {

bool overlap(const Tensor& one, const Tensor& other) {
  return one && other && one.data < other.data + other.bytes() && other.data < one.data + one.bytes();
}

// Runs a graph's steps, and before each fills with NaN every value of the pass that does not hold a result which is
// still to be read. It works that out from the steps alone.
class Poisoned final : public Unit {
 public:
  explicit Poisoned(std::shared_ptr<const Unit> unit, std::function<void(std::vector<Step>&)> damage = {})
      : Unit(unit->traits()), unit_(std::move(unit)), damage_(std::move(damage)) {}

  void lay_out(Storage& storage) const override { unit_->lay_out(storage); }
  double flops_per_token(Phase /*phase*/, Recompute /*level*/, int64_t /*row_length*/) const override { return 0; }
  void forward(Pass& pass) const override { run(pass); }
  void backward(Pass& pass) const override { run(pass); }

 private:
  void run(Pass& pass) const {
    const PassSchedule& schedule =
        dynamic_cast<const GraphUnit&>(*unit_).schedule(pass.storage.phase, pass.storage.level);
    const Tensor saved = Carver(pass.storage.saved).take(DType::byte, 1, 0);
    const Frame frame = schedule.open_frame(pass);
    std::vector<Step> steps = schedule.steps();
    if (damage_) damage_(steps);
    // What comes from outside the pass, or outlasts it.
    const std::vector<Tensor> kept{pass.input, pass.output_gradient,
                                   Tensor::dense(saved.data, DType::byte, 1, pass.storage.saved.used())};
    const Tensor& result = pass.storage.phase == Phase::backward ? pass.input_gradient : pass.output;
    for (size_t now = 0; now < steps.size(); ++now) {
      std::vector<Tensor> live = kept;
      for (int index = 0; index < std::ssize(frame.tensors); ++index) {
        if (is_live({index}, steps, now, is_last_in(result, {index}, steps, frame)))
          live.push_back(frame.tensors[index]);
      }
      for (const Tensor& tensor : frame.tensors) {
        if (tensor && std::ranges::none_of(live, std::bind_front(overlap, tensor)))
          std::memset(tensor.data, 0xff, tensor.bytes());
      }
      steps[now].call(frame);
    }
  }

  static bool is_live(Value value, std::span<const Step> steps, size_t now, bool is_result) {
    const auto writes = [&](const Step& step) { return std::ranges::count(step.writes, value) > 0; };
    const auto reads = [&](const Step& step) {
      return std::ranges::count(step.reads, value) + std::ranges::count(step.reusable, value) > 0;
    };
    return std::ranges::any_of(steps.first(now), writes) &&
           (is_result || std::ranges::any_of(steps.subspan(now), reads));
  }

  static bool is_last_in(const Tensor& memory, Value value, const std::vector<Step>& steps, const Frame& frame) {
    Value last;
    for (const Step& step : steps) {
      for (const Value written : step.writes) last = overlap(frame[written], memory) ? written : last;
    }
    return last == value;
  }

  std::shared_ptr<const Unit> unit_;
  std::function<void(std::vector<Step>&)> damage_;
};

// A block of random layers, each of which reads a random earlier value. So values have any number of readers.
class RandomBlock {
 public:
  RandomBlock(Model& model, uint32_t seed) : g_(model, block_traits(0), "", 0.4F), random_(seed) {
    values_.push_back({g_.input(), width});
    for (int layers = 3 + below(8); layers > 0; --layers) add_layer();
    Value sum = g_.linear(use(values_.back()), {{name(), width}});
    for (const Made& value : values_) {
      if (!value.used) sum = g_.linear(value.value, {{name(), width}}, {.add = sum, .dropout = site()});
    }
    if (below(3) == 0) sum = g_.norm(sum, name(), {1e-5F, below(2) == 0});
    g_.finish(g_.dropout(sum, site()));
  }

  static constexpr int64_t width = 6;

 private:
  struct Made {
    Value value;
    int64_t width;
    bool used = false;
  };

  int below(size_t limit) { return static_cast<int>(random_() % limit); }
  std::string name() { return fmt::format("layer{}", count_++); }
  DropoutSite site() { return {below(3) == 0 ? 0.25F : 0, count_++}; }
  static Value use(Made& value) {
    value.used = true;
    return value.value;
  }

  void add_layer() {
    Made& from = values_[below(2) == 0 ? values_.size() - 1 : below(values_.size())];
    Made& other = values_[below(values_.size())];
    const Value x = use(from);
    const Activation function = below(2) == 0 ? Activation::silu : Activation::gelu_tanh;
    Made made{{}, from.width};
    switch (below(9)) {
      case 0: made.value = g_.norm(x, name(), {0.1F, below(2) == 0}); break;
      case 1: made.value = g_.activation(x, function); break;
      case 2: made.value = g_.dropout(x, {0.25F, count_++}); break;
      case 3: made = from.width % 4 == 0 ? Made{g_.gate(x, function), from.width / 2} : projection(x); break;
      case 4:
        made = {g_.linear(x, {{name(), other.width}},
                          {.add = use(other), .dropout = site(), .scale = below(2) == 0 ? 1 : 0.5F}),
                other.width};
        break;
      case 5: made = attention(x); break;
      case 6: made.value = other.width == from.width ? g_.add(x, use(other)) : g_.scale(x, 0.75F); break;
      case 7: made.value = g_.norm(x, name(), {0.1F, /*rms=*/true, /*offset=*/1}); break;
      default: made = projection(x);
    }
    values_.push_back(made);
  }

  Made projection(Value x) {
    const int64_t rows = 2 + 2 * below(4);
    if (below(2) == 0) return {g_.linear(x, {{name(), rows}, {name(), 4}}, {.bias = below(2) == 0}), rows + 4};
    return {g_.linear(x, {{name(), rows + 2}}, {.dropout = site(), .conv1d = true}), rows + 2};
  }

  Made attention(Value x) {
    const int64_t key_heads = 1 + below(2);
    Value qkv = g_.linear(x, {{name(), (2 + 2 * key_heads) * 4}});
    RopeOptions rope{2, key_heads, {{1, 0.1F}}};
    if (key_heads == 2 && below(2) == 0) qkv = g_.deinterleave(qkv, 2);
    if (below(2) == 0) {
      rope.norms = {name(), name(), {0.1F, true}, /*across_heads=*/below(2) == 0};
    } else if (below(2) == 0) {
      rope.rotation = {.frequencies = {1}, .scale = 1.2F, .long_frequencies = {0.3F}, .short_context = 4};
    }
    if (below(3) > 0) qkv = g_.rope(qkv, rope);
    return {g_.attention(qkv, {.heads = 2, .key_heads = key_heads, .window = below(2) * int64_t{3}, .dropout = site()}),
            8};
  }

  UnitGraph g_;
  std::mt19937 random_;
  std::vector<Made> values_;
  uint32_t count_ = 1;
};

Model random_model(uint32_t seed, bool tune) {
  Model model{.inputs = {{"input_ids"}, {"targets"}}};
  UnitGraph embedding(model, {.name = "embedding"}, "", 0.4F);
  embedding.finish(embedding.embedding({{"tokens", 53, "input_ids"}}, RandomBlock::width));
  const RandomBlock block(model, seed);
  add_language_head(model, "final_norm", {1e-5F}, /*tied=*/false,
                    {.scale = seed % 3 == 0 ? 0.7F : 1, .cap = seed % 4 == 1 ? 2.0F : 0});
  std::mt19937 random(seed);
  return tune ? tuned(model, draw_tuning(model, random)) : model;
}

std::vector<std::string> faults_of_random_graph(uint32_t seed, bool tune,
                                                const std::function<void(std::vector<Step>&)>& damage = {}) {
  Model model = random_model(seed, tune);
  model.units[1] = std::make_shared<Poisoned>(model.units[1], damage);
  return check_gradients(model, TokenRows(2, 7, 3));
}

}  // namespace

// The fixture was recorded from blocks whose forward, backward and memory were written out by hand.
TEST_CASE("each family has the FLOPs of a hand-written block, in no more memory") {
  const Json expected = read_json_object(fixtures() / "block_memory.json");
  const Json recorded = record_families();
  REQUIRE(recorded.size() == expected.size());
  for (const auto& pass : expected.items()) {
    INFO(pass.key());
    const Json& ours = recorded.at(pass.key());
    CHECK(ours["flops"] == pass.value().at("flops"));
    CHECK(ours["saved"] <= pass.value().at("saved"));
    CHECK(ours["scratch"] <= pass.value().at("scratch"));
  }
}

TEST_CASE("a bias takes a pass of its own over its gradient only where RoPE has changed that") {
  const Json recorded = record_families();
  for (const auto& pass : recorded.items()) {
    INFO(pass.key());
    const bool has_rotated_bias = pass.key().starts_with("Qwen3 with biases with dropout, block, backward");
    CHECK(pass.value().at("column_sums") == (has_rotated_bias ? 1 : 0));
  }
}

// By hand, one slot serves the gradients of the norms', the attention's and the gate's outputs, and another those of
// the two fused projections. The residual stream's gradient lies where the input's will.
TEST_CASE("a Llama block of any shape needs no more scratch memory for its gradients than a hand-written one") {
  std::mt19937 random(GENERATE(range(0U, 200U)));
  const auto up_to = [&](int64_t most) { return 1 + static_cast<int64_t>(random()) % most; };
  DecoderConfig c = tiny_llama();
  c.width = up_to(100);
  c.inner_width = up_to(4 * c.width);
  c.key_heads = up_to(4);
  c.heads = c.key_heads * up_to(4);
  c.head_size = 2 * up_to(8);
  c.rotation.frequencies.resize(c.head_size / 2);
  c.head_norms = up_to(2) == 1;
  CAPTURE(c.width, c.inner_width, c.key_heads, c.heads, c.head_size, c.head_norms);

  const int64_t queries = c.heads * c.head_size;
  const int64_t columns = std::max({c.width, queries, c.inner_width}) +
                          std::max(queries + 2 * c.key_heads * c.head_size, 2 * c.inner_width) +
                          (c.head_norms ? queries : 0);
  for (const Recompute level : {Recompute::none, Recompute::activation}) {
    Storage sizes{Phase::backward, level, DType::fp32, 256};
    make_llama(c).units[1]->lay_out(sizes);
    const int64_t rebuilt = level == Recompute::activation ? c.inner_width : 0;
    CHECK(sizes.scratch.used() <= 4 * sizes.tokens * (columns + rebuilt));
  }
}

TEST_CASE("random graphs have the right gradients at every recompute level, with dead memory poisoned") {
  const uint32_t seed = GENERATE(range(0, draws(60)));
  const bool tune = GENERATE(false, true);
  CAPTURE(seed, tune);
  const std::vector<std::string> faults = faults_of_random_graph(seed, tune);
  CAPTURE(faults);
  CHECK(faults.empty());
}

TEST_CASE("random graphs train the same in tiles, at every recompute level") {
  const uint32_t seed = GENERATE(range(0, draws(60)));
  Trial trial(random_model(seed, /*tune=*/seed % 2 == 1));
  trial.strategy.batch.sequence_length = 7;
  trial.on(1, 0, 3, 3).samples = trial.held_out = std::make_shared<TokenRows>(6, 7, 3);
  trial.optimizer =
      make_adamw({.epsilon = 1e-2, .weight_decay = 0.1});  // some gradients here are zero but for rounding
  const Result whole = trial.run();
  trial.strategy.tile_tokens = 1 + seed % 5;
  const Result tiled = trial.run();
  CAPTURE(seed);
  check_agreement(tiled, whole);
  for (int level = 1; level <= 4; ++level) {
    trial.strategy.recompute = {static_cast<Recompute>(level)};
    CHECK(trial.run().same_bits(tiled));
  }
}

TEST_CASE("a fused projection takes two matrix multiplications if frozen, three for its As and three for each B") {
  const Model plain = make_llama(tiny_llama());
  const auto products = [&](const std::vector<std::string>& adapted) {
    Tuning tuning;
    for (const Parameter& tensor : tensors_of(plain.parameters)) tuning.frozen.insert(tensor.name);
    tuning.frozen.erase("model.embed_tokens.weight");
    for (const std::string& name : adapted) tuning.adapted.insert("model.layers.1.self_attn." + name);
    const Model model = tuned(plain, tuning);
    int count = 0;
    for (const Phase phase : {Phase::forward, Phase::backward})
      count += record_pass(model, *model.units[2], phase, Recompute::none).at("products").get<int>();
    return count;
  };
  CHECK(products({}) == 4 * 2);
  CHECK(products({"q_proj"}) == 4 * 2 + 3 + 3);
  CHECK(products({"q_proj", "k_proj", "v_proj"}) == 4 * 2 + 3 + 3 * 3);
}

TEST_CASE("the poison finds a step that reads more than it declares") {
  const auto forget_reads = [](std::vector<Step>& steps) { steps.back().reads = steps.back().reusable = {}; };
  check_mentions(refusal_of([&] { faults_of_random_graph(0, /*tune=*/false, forget_reads); }), {"not finite"});
}

TEST_CASE("a mistake in a graph is named where the graph is finished") {
  const auto mistake = [](const std::function<Value(UnitGraph&, Value)>& build) -> std::string {
    Model model = make_gpt2(tiny_gpt2(0, 1));
    model.units.pop_back();
    UnitGraph g(model, block_traits(1), "", 1);
    try {
      g.finish(build(g, g.input()));
    } catch (const std::logic_error& error) {
      return error.what();
    }
    return "";
  };
  CHECK(mistake([](UnitGraph& g, Value x) { return g.linear(x, {{"a", 4}}); }).empty());
  check_mentions(mistake([](UnitGraph& g, Value x) { return g.linear(x, {{"a", 4}}, {.add = x}); }), {"another width"});
  check_mentions(mistake([](UnitGraph& g, Value x) {
                   g.linear(x, {{"a", 4}});
                   return g.linear(x, {{"b", 4}});
                 }),
                 {"never used"});
  check_mentions(mistake([](UnitGraph& g, Value x) { return g.attention(x, {.heads = 4}); }), {"its heads"});
}

}  // namespace shardwise
