#include "sharding/trial.h"
#include "support/catch.h"

namespace shardwise {

TEST_CASE("reproducible runs have the same bits under every strategy") {
  DecoderConfig llama = tiny_llama(0.1F);
  llama.tied_head = true;
  const int cell = GENERATE(range(0, draws(2 * 2 * 3)));
  Trial trial = cell % 2 == 1 ? Trial(llama) : Trial(tiny_gpt2(0.1F));
  const DType type = cell % 4 < 2 ? DType::fp32 : DType::bf16;
  trial.strategy.precision.type = type;
  trial.strategy.precision.communication_type = DType::fp32;
  trial.samples = std::make_shared<TokenRows>(31, trial.strategy.batch.sequence_length, 1);  // the last step is short
  const Result usual = trial.on(1, 0, 1).run();
  trial.strategy.reproducible = true;
  check_agreement(trial.run(), usual, type);
  // This mode rounds each micro-batch's gradient to the type that is sent. Once that has moved weights by a bit of
  // bf16, these models' norms part by several percent, so only the first step's is compared.
  trial.strategy.precision.communication_type = type;
  const uint32_t kind = cell % 3;
  set_state_types(trial.strategy, kind);
  const int64_t tile = trial.strategy.tile_tokens = kind == 1 ? 7 : 0;
  const Result expected = trial.run();
  if (kind == 0) CHECK(relative_error(expected.norms[0], usual.norms[0]) < 1e-3);

  std::mt19937 random(static_cast<uint32_t>(type) + 2 * kind);
  for (int draw = 0; draw < draws(kind == 0 ? 20 : 10); ++draw) {
    draw_strategy(trial, random);
    trial.strategy.tile_tokens = tile;
    trial.on(std::array{1, 2, 3, 4, 6}.at(draw % 5), draw % 4, 1);
    trial.strategy.batch.wave = 1 + static_cast<int64_t>(random() % trial.strategy.batch.accumulation);
    trial.strategy.offload.parameters = trial.strategy.offload.parameters && trial.strategy.stage == 3;
    INFO(trial.describe());
    CHECK(trial.run().same_bits(expected));
  }
  trial.on(3, 3, 1).strategy.batch.wave = 1;
  trial.strategy.reproducible = false;
  trial.strategy.tile_tokens = 0;
  set_state_types(trial.strategy, 0);
  CHECK_FALSE(trial.run().same_bits(usual));
}

TEST_CASE("with tf32, reproducible runs stay near fp32 and have the same bits under every strategy") {
  DecoderConfig config = tiny_llama(0.1F, 2);
  config.width = 40;  // Narrower matrices are multiplied in fp32.
  config.initial_deviation = 0.1F;
  Trial trial(config);
  trial.strategy.reproducible = true;
  const Result exact = trial.on(1, 0, 2).run();
  trial.strategy.precision.tf32 = true;
  const Result expected = trial.run();
  CHECK_FALSE(expected.same_bits(exact));
  CHECK(largest_difference(expected.losses, exact.losses) < 1e-3);
  for (size_t step = 0; step < exact.norms.size(); ++step)
    CHECK(relative_error(expected.norms[step], exact.norms[step]) < 1e-3);

  std::mt19937 random(1);
  for (int draw = 0; draw < draws(8); ++draw) {
    draw_strategy(trial, random);
    trial.strategy.tile_tokens = 0;
    trial.on(1 + draw % 3, trial.strategy.stage, 2).strategy.batch.wave = 1 + draw % 2;
    INFO(trial.describe());
    CHECK(trial.run().same_bits(expected));
  }
}

TEST_CASE("an exact sum is right and has no order") {
  std::mt19937_64 random(1);
  std::vector<double> terms(1000);
  for (double& term : terms)
    term = std::ldexp(static_cast<double>(random() >> 11), static_cast<int>(random() % 560) - 320);
  ExactSum forwards;
  ExactSum by_digit;
  for (const double term : terms) forwards.add(term);
  std::ranges::shuffle(terms, random);
  for (const double term : terms) {
    for (int place = 0; place <= ExactSum::nans; ++place) by_digit.digits[place] += ExactSum::digit_of(term, place);
  }
  CHECK(forwards.digits == by_digit.digits);

  forwards.add(0x1.8p-300);
  for (const double term : terms) forwards.add(-term);
  CHECK(forwards.value() == 0x1.8p-300);
  forwards.add(INFINITY);
  CHECK(std::isinf(forwards.value()));
  forwards.add(NAN);
  CHECK(std::isnan(forwards.value()));
}

}  // namespace shardwise
