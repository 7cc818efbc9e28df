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

// Each unit is written forward only. Its backward pass, its memory and its recompute levels are derived.
Model make_model(const Sizes& sizes) {
  constexpr float deviation = 0.02F;  // of fresh weights
  const int64_t width = sizes.width;
  Model model{.inputs = {{"pixels", DType::fp32, sizes.pixels}, {"targets", DType::int32, 1}}};
  UnitGraph stem(model, {.name = "stem"}, "", deviation);
  stem.finish(stem.linear(stem.data("pixels"), {{"stem", width}}));

  for (int64_t index = 0; index < sizes.blocks; ++index) {
    UnitGraph g(model, block_traits(index), "blocks." + std::to_string(index) + ".", deviation);
    const Value x = g.input();
    const Value wide = g.linear(g.norm(x, "norm", {.epsilon = 1e-5F}), {{"expand", 4 * width}});
    g.finish(g.linear(g.activation(wide, Activation::gelu_tanh), {{"contract", width}}, {.add = x}));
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
