// The last block skips the tokens that the head does not read. With `tile_mlp` it takes them all, which is the
// reference.
#include <atomic>

#include "models/layer.h"
#include "sharding/trial.h"
#include "support/catch.h"

namespace shardwise {
namespace {

constexpr int64_t one_tile = 1 << 20;

// Most of each row is a prompt, and some rows have no target at all.
std::shared_ptr<TokenRows> rows_with_prompts(int64_t count, int64_t most_tokens, uint32_t seed) {
  auto rows = std::make_shared<TokenRows>(count, most_tokens, seed);
  for (int64_t row = 0; row < count; ++row) {
    std::vector<int32_t>& targets = rows->targets[row];
    std::fill_n(targets.begin(), row % 5 == 4 ? targets.size() : targets.size() * 2 / 3, no_target);
  }
  return rows;
}

class TokenCounter final : public Layer {
 public:
  TokenCounter(std::atomic<int64_t>& tokens, bool has_term) : tokens_(tokens), has_term_(has_term) {}

  Traits traits(const std::vector<ValueShape>& inputs) const override {
    Traits all{.output = inputs[0], .backward_reads_inputs = false, .is_token_wise = true};
    if (has_term_) all.terms.push_back({"probe", Divisor::tokens, 0});
    return all;
  }
  void forward(const Call& call) const override {
    tokens_ += call.output.rows;
    call.pass.kernels.convert(call.output, call.inputs[0]);
  }
  void backward(const Call& call) const override {
    call.pass.kernels.convert(call.input_gradients[0], call.output_gradient);
  }

 private:
  std::atomic<int64_t>& tokens_;
  bool has_term_;
};

}  // namespace

TEST_CASE("skipping the tokens without a target changes no result, with dropout and under any strategy") {
  const uint32_t seed = GENERATE(range(0, draws(8, 2)));
  std::mt19937 random(seed);
  DecoderConfig llama = tiny_llama(0.1F, 2);
  llama.context = 150;  // so that attention skips whole tiles
  Trial trial = seed % 2 == 0 ? Trial(llama) : Trial(tiny_gpt2(0.1F, 2));
  trial.samples = rows_with_prompts(24, trial.strategy.batch.sequence_length, seed);
  trial.held_out = rows_with_prompts(5, trial.strategy.batch.sequence_length, seed + 1);
  if (seed % 4 > 1) trial.tune(draw_tuning(*trial.model, random));
  trial.strategy.tile_tokens = one_tile;
  const Result whole = trial.run();
  for (int draw = 0; draw < 3; ++draw) {
    if (draw > 0) draw_strategy(trial, random);
    trial.strategy.tile_tokens = 0;
    INFO("seed " << seed << ": " << trial.describe());
    check_agreement(trial.run(), whole);
  }
}

TEST_CASE("a layer after the last attention sees only the targets, unless it adds to a term of the loss") {
  const bool has_term = GENERATE(false, true);
  std::atomic<int64_t> seen = 0;
  const DecoderConfig config = tiny_llama(0, 1);
  const auto write_block = [&](UnitGraph& g, uint32_t index) {
    g.finish(g.layer("counter", std::make_shared<TokenCounter>(seen, has_term), {llama_attention(g, config, index)}));
  };
  Trial trial(make_decoder(config, config.rms(), write_block), config.context);
  const auto rows = rows_with_prompts(12, config.context, 1);
  trial.samples = rows;
  trial.held_out = nullptr;
  trial.run();
  int64_t tokens = 0;
  int64_t targets = 0;
  for (int64_t row = 0; row < rows->count(); ++row) {
    tokens += rows->shape(row).tokens;
    targets += rows->shape(row).targets;
  }
  CHECK(seen == (has_term ? tokens : round_up(targets, 8)));
}

}  // namespace shardwise
