// A model that shardwise has never seen: it labels each patch of an image, with a stack of residual MLPs.
// `own_model check` tests its gradients. Any other command line is that of the shardwise program.
#include <shardwise/shardwise.h>

#include <iostream>
#include <random>

using namespace shardwise;

namespace {

constexpr int32_t classes = 4;

struct Sizes {
  int64_t patches, pixels, width, blocks;
};

// A patch is noise over stripes, and its label says how far apart those are. To shardwise, a patch is a token.
class Images final : public Samples {
 public:
  Images(const Sizes& sizes, int64_t first, int64_t count) : sizes_(sizes), first_(first), count_(count) {}

  int64_t count() const override { return count_; }
  SampleShape shape(int64_t /*index*/) const override { return {.tokens = sizes_.patches, .targets = sizes_.patches}; }
  void read(int64_t index, const NamedTensors& inputs) const override {
    std::mt19937 random(first_ + index);
    std::uniform_real_distribution<float> noise(-1, 1);
    for (int64_t patch = 0; patch < sizes_.patches; ++patch) {
      const int32_t label = *inputs["targets"].row<int32_t>(patch) = static_cast<int32_t>(random() % classes);
      auto* pixels = inputs["pixels"].row<float>(patch);
      for (int64_t i = 0; i < sizes_.pixels; ++i) pixels[i] = noise(random) + ((i >> label) % 2 == 0 ? 0.1F : -0.1F);
    }
  }

 private:
  Sizes sizes_;
  int64_t first_, count_;
};

// output = pixels W + b. Inputs keep the type that they were declared with, so they are converted to the model's.
class Stem final : public Unit {
 public:
  Stem(const Traits& traits, const Sizes& sizes, const Linear& linear) : Unit(traits), sizes_(sizes), linear_(linear) {}

  void lay_out(Storage& storage) const override { carve(storage); }
  double flops_per_token(Phase /*phase*/, Recompute /*level*/, int64_t /*row_length*/) const override {
    return 2.0 * static_cast<double>(sizes_.pixels * sizes_.width);
  }
  void forward(Pass& pass) const override { linear_.forward(pass, pass.output, pixels(pass)); }
  void backward(Pass& pass) const override { linear_.backward_to_weights(pass, pass.output_gradient, pixels(pass)); }

 private:
  Tensor carve(Storage& storage) const { return storage.scratch.take(storage.type, storage.tokens, sizes_.pixels); }
  Tensor pixels(Pass& pass) const {
    const Tensor converted = carve(pass.storage);
    pass.kernels.convert(converted, pass.batch.inputs["pixels"]);
    return converted;
  }

  Sizes sizes_;
  Linear linear_;
};

// output = input + contract(gelu(expand(norm(input))))
class Block final : public Unit {
 public:
  Block(const Traits& traits, int64_t width, const LayerNorm& norm, const Linear& expand, const Linear& contract)
      : Unit(traits), width_(width), norm_(norm), expand_(expand), contract_(contract) {}

  void lay_out(Storage& storage) const override { carve(storage); }
  double flops_per_token(Phase phase, Recompute level, int64_t /*row_length*/) const override {
    const double product = 8.0 * static_cast<double>(width_ * width_);
    return block_flops(phase, level, {.first_products = product, .last_product = product});
  }

  void forward(Pass& pass) const override {
    const Tensors t = carve(pass.storage);
    build(pass, t, Recompute::block);
    contract_.forward(pass, pass.output, t.activated, /*residual=*/pass.input);
  }
  void backward(Pass& pass) const override {
    const Tensors t = carve(pass.storage);
    build(pass, t, pass.storage.level);
    contract_.backward(pass, t.gradient, pass.output_gradient, t.activated);
    pass.kernels.activate_backward(t.gradient, t.expanded, Activation::gelu_tanh);
    expand_.backward(pass, pass.input_gradient, t.gradient, t.normed);
    norm_.backward(pass, pass.input_gradient, pass.input_gradient, pass.input, t.statistics, pass.output_gradient);
  }

 private:
  struct Tensors {
    Tensor statistics, normed, expanded, activated, gradient;
  };
  // The same lines size the memory and hand it out. home() is kept for backward, unless the level rebuilds it.
  Tensors carve(Storage& s) const {
    return {s.home(Recompute::norms).take(DType::fp32, s.tokens, 2),
            s.home(Recompute::norms).take(s.type, s.tokens, width_),
            s.home(Recompute::products).take(s.type, s.tokens, 4 * width_),
            s.home(Recompute::activation).take(s.type, s.tokens, 4 * width_),
            s.scratch.take(s.type, s.phase == Phase::backward ? s.tokens : 0, 4 * width_)};
  }
  void build(Pass& pass, const Tensors& t, Recompute level) const {
    if (level >= Recompute::norms) norm_.forward(pass, t.normed, t.statistics, pass.input);
    if (level >= Recompute::products) expand_.forward(pass, t.expanded, t.normed);
    if (level >= Recompute::activation) pass.kernels.activate(t.activated, t.expanded, Activation::gelu_tanh);
  }

  int64_t width_;
  LayerNorm norm_;
  Linear expand_, contract_;
};

Model make_model(const Sizes& sizes) {
  const int64_t width = sizes.width;
  Model model{.inputs = {{"pixels", DType::fp32, sizes.pixels}, {"targets", DType::int32, 1}}};
  UnitBuilder stem{model, {.name = "stem", .output_width = width, .backward_reads_weights = false}};
  const Linear projection = stem.linear({{"stem", width}}, sizes.pixels);
  model.units.push_back(std::make_unique<Stem>(stem.unit, sizes, projection));

  for (int64_t index = 0; index < sizes.blocks; ++index) {
    const std::string name = "blocks." + std::to_string(index);
    UnitBuilder block{model, {.name = name, .output_width = width, .is_block = true}, name + "."};
    const LayerNorm norm = block.norm("norm", width, 1e-5F);
    const Linear expand = block.linear({{"expand", 4 * width}}, width);
    const Linear contract = block.linear({{"contract", width}}, 4 * width);
    model.units.push_back(std::make_unique<Block>(block.unit, width, norm, expand, contract));
  }

  // A label for each token is what a language model's head predicts too.
  UnitBuilder head{model, {.name = "head"}};
  const LayerNorm norm = head.norm("norm", width, 1e-5F);
  head.linear({{"classifier", classes}}, width, /*has_bias=*/false);
  model.units.push_back(make_language_head(head.unit, norm, width, classes));
  return model;
}

}  // namespace

int main(int count, char** words) {
  const std::vector<std::string> arguments(words + 1, words + count);
  if (arguments == std::vector<std::string>{"check"}) {
    const Sizes tiny{.patches = 5, .pixels = 12, .width = 8, .blocks = 2};
    const std::vector<std::string> faults = check_gradients(make_model(tiny), Images(tiny, 0, 2));
    for (const std::string& fault : faults) std::cout << fault << "\n";
    std::cout << faults.size() << " wrong gradients\n";
    return faults.empty() ? 0 : 1;
  }
  const Sizes sizes{.patches = 256, .pixels = 32 * 32 * 3, .width = 128, .blocks = 4};  // 3 MiB an image
  const Images train(sizes, 0, 10'000);
  const Images held_out(sizes, 10'000, 8);
  return Trainer().run({"own_model", make_model(sizes), &train, &held_out}, arguments);
}
