// Frozen, quantised and adapted models under every strategy. e2e/reference_test.cpp holds them against PyTorch.
#include "models/tuning/tuned_weights.h"
#include "sharding/schedule/schedule.h"
#include "sharding/trial.h"
#include "support/catch.h"

namespace shardwise {
namespace {

Tuning lora_on_all(const Model& model, bool nf4) {
  Tuning tuning{.lora = {.rank = 2}};
  for (const Parameter& tensor : tensors_of(model.parameters)) tuning.frozen.insert(tensor.name);
  for (const Projection& projection : projections_of(model)) {
    tuning.adapted.insert(projection.name);
    if (nf4) tuning.quantized.insert(projection.weight());
  }
  return tuning;
}

Tuning frozen_with_prefixes(const Model& model, const std::vector<std::string>& prefixes) {
  Tuning tuning;
  for (const Parameter& tensor : tensors_of(model.parameters)) {
    for (const std::string& prefix : prefixes) {
      if (tensor.name.starts_with(prefix)) tuning.frozen.insert(tensor.name);
    }
  }
  return tuning;
}

int64_t ops_named(const Plan& plan, const std::string& start) {
  return std::ranges::count_if(plan.ops, [&](const Op& op) { return op.name.starts_with(start); });
}

// Its blocks are large enough for buckets of their own.
Trial wide_trial() {
  DecoderConfig config = tiny_llama();
  config.width = 512;
  config.inner_width = 1024;
  return Trial(config);
}

}  // namespace

TEST_CASE("every drawn strategy agrees with the plain run of a drawn tuning") {
  const uint32_t seed = GENERATE(range(0, draws(24)));
  std::mt19937 random(seed);
  DecoderConfig llama = tiny_llama(0.1F);
  llama.tied_head = seed % 4 == 1;
  llama.width = seed % 3 == 0 ? 16 : llama.width;  // then fused projections end with whole blocks of NF4
  Trial trial = seed % 2 == 0 ? Trial(tiny_gpt2(0.1F)) : Trial(llama);
  trial.tune(draw_tuning(*trial.model, random));
  const Result plain = trial.run();
  for (int draw = 0; draw < 4; ++draw) {
    draw_strategy(trial, random);
    INFO("seed " << seed << ": " << trial.describe());
    const Result result = trial.run();
    check_agreement(result, plain);
    CHECK(result.traffic == forecast(trial.job()).traffic);
  }
}

TEST_CASE("reproducible runs of a drawn tuning have the same bits under every strategy") {
  const uint32_t seed = GENERATE(range(0, draws(12)));
  std::mt19937 random(seed);
  Trial trial = seed % 2 == 0 ? Trial(tiny_gpt2(0.1F)) : Trial(tiny_llama(0.1F));
  trial.tune(draw_tuning(*trial.model, random));
  trial.strategy.precision.type = trial.strategy.precision.communication_type =
      std::array{DType::fp32, DType::bf16, DType::fp16}.at(seed % 3);
  trial.strategy.reproducible = true;
  const int64_t tile = trial.strategy.tile_tokens = seed % 4 < 2 ? 0 : 7;
  const Result expected = trial.on(1, 0, 1).run();
  for (int draw = 0; draw < 3; ++draw) {
    draw_strategy(trial, random);
    trial.strategy.tile_tokens = tile;
    trial.on(trial.ranks, trial.strategy.stage, 1);
    INFO("seed " << seed << ": " << trial.describe());
    CHECK(trial.run().same_bits(expected));
  }
}

TEST_CASE("a tuned model computes what its merged weights do") {
  const uint32_t seed = GENERATE(range(0, draws(18)));
  std::mt19937 random(seed);
  Trial merged = seed % 2 == 0 ? Trial(tiny_gpt2()) : Trial(tiny_llama());
  if (seed % 3 == 2) merged = Trial(tiny_hybrid(), DeltaShape::chunk + 15);
  merged.settings.schedule.peak = 0;
  const Model& plain = *merged.model;
  const Tuning tuning = draw_tuning(plain, random);
  Trial trial = Trial(merged).tune(tuning);
  // A quantised Conv1D weight is transposed in the tuned model, so the base comes from the plain one.
  TensorSources tensors = by_tensor(plain.parameters, merged.source);
  tensors.merge(by_tensor(trial.model->parameters, trial.source));
  merged.source = by_parameter(plain.parameters, merged_weights(plain, tuning, tensors, /*already_rounded=*/false));
  CHECK(std::abs(trial.run().losses.back() - merged.run().losses.back()) < 1e-5);
}

TEST_CASE("fresh adapters change no loss, and follow the seed and their names alone") {
  Trial trial(tiny_llama());
  trial.settings.schedule.peak = 0;
  const Result without = trial.run();
  const std::shared_ptr<const Model> plain = trial.model;
  const TensorSources base = by_tensor(plain->parameters, trial.source);
  Tuning tuning = lora_on_all(*plain, /*nf4=*/false);
  trial.model = std::make_shared<Model>(tuned(*plain, tuning));
  trial.source = tuned_weights(*plain, *trial.model, with_adapters(*plain, tuning, base, {}, /*seed=*/1));
  CHECK(largest_difference(trial.run().losses, without.losses) < 1e-6);

  const auto fresh = [&](const std::string& projection, uint64_t seed) {
    std::vector<float> values(2 * 18);
    with_adapters(*plain, tuning, base, {}, seed).at("model.layers.2.mlp." + projection + ".lora_A.weight")(0, values);
    return values;
  };
  const std::vector<float> among_all = fresh("up_proj", 1);
  CHECK(among_all != fresh("gate_proj", 1));
  CHECK(among_all != fresh("up_proj", 2));
  const auto [least, most] = std::ranges::minmax(among_all);
  CHECK((least >= -1 / std::sqrt(18.0) && least < -0.15 && most <= 1 / std::sqrt(18.0) && most > 0.15));
  tuning.adapted = {"model.layers.2.mlp.up_proj"};
  CHECK(among_all == fresh("up_proj", 1));
}

TEST_CASE("a frozen tensor costs no gradient, state, traffic or checkpoint byte") {
  Trial trial = wide_trial().on(2, GENERATE(0, 1, 2), 6);
  trial.tune(lora_on_all(*trial.model, /*nf4=*/false));
  const Job job = trial.job();
  const int64_t trained = trial.model->trained_parameter_count();
  REQUIRE(trained < trial.model->parameter_count() / 50);
  const int64_t padded = trained + trained / 20;
  const Forecast planned = forecast(job);
  CHECK(planned.memory[Space::device].peaks[index_of(Purpose::gradients)] <= 6 * padded);
  CHECK(planned.memory[Space::device].peaks[index_of(Purpose::optimizer)] <= 8 * padded);
  CHECK(planned.traffic.bytes_sent <= 4 * padded + 4096);
  CHECK(job.state_shard_bytes() * job.ranks <= 12 * padded);
}

TEST_CASE("backward stops at the lowest trained unit") {
  Trial trial(tiny_llama());
  trial.strategy.offload.activations = true;
  trial.tune(frozen_with_prefixes(*trial.model, {"model.embed_tokens.", "model.layers.0.", "model.layers.1."}));
  const Job job = trial.job();
  const Plan plan = training_plan(job);
  CHECK(ops_named(plan, "backward") == 3);
  CHECK(ops_named(plan, "backward block 2") == 1);
  CHECK(ops_named(plan, "offload block input") == 1);
}

TEST_CASE("quantised weights are stored, fetched and gathered in 4.5 bits") {
  const auto planned = [](bool nf4) {
    Trial trial = wide_trial().on(2, 3, 6);
    trial.strategy.precision.type = trial.strategy.precision.communication_type = DType::bf16;
    trial.strategy.offload.parameters = true;
    return forecast(trial.tune(lora_on_all(*trial.model, nf4)).job());
  };
  const auto share = [](int64_t part, int64_t whole) { return static_cast<double>(part) / static_cast<double>(whole); };
  const auto on_host = [](const Forecast& its) { return its.memory[Space::host].peaks[index_of(Purpose::parameters)]; };
  // 4.5 / 16 is 0.28, and the embeddings, norms and adapters stay as they are.
  CHECK(share(on_host(planned(true)), on_host(planned(false))) < 0.30);
  CHECK(share(planned(true).traffic.bytes_sent, planned(false).traffic.bytes_sent) < 0.30);
}

TEST_CASE("with tf32, a CPU multiplies straight from NF4, to the same bits and in less memory") {
  const int kind = GENERATE(0, 1, 2);
  DecoderConfig llama = tiny_llama(0.1F, 2);
  llama.width = 48;
  llama.inner_width = 144;
  llama.head_size = 12;
  llama.rotation = {{1, 0.1F, 0.01F}};
  llama.head_norms = false;
  Gpt2Config gpt2 = tiny_gpt2(0.1F, 2);
  gpt2.width = 80;
  const Json wide_experts{{"hidden_size", 48}, {"moe_intermediate_size", 48}, {"shared_expert_intermediate_size", 48}};
  Trial trial = kind == 0 ? Trial(llama) : (kind == 1 ? Trial(gpt2) : Trial(tiny_hybrid(2, wide_experts), 30));
  Tuning tuning = lora_on_all(*trial.model, /*nf4=*/true);
  // A narrow matrix is multiplied in fp32 once it is dequantised.
  for (const Projection& projection : projections_of(*trial.model)) {
    if (std::min(projection.inputs, projection.outputs) <= 32) tuning.quantized.erase(projection.weight());
  }
  trial.tune(tuning).on(2, 3, 3).threads = 2;
  trial.strategy.precision.tf32 = true;
  const auto parameter_bytes = [&] {
    return forecast(trial.job()).memory[Space::device].peaks[index_of(Purpose::parameters)];
  };
  const Result dequantized = trial.run();
  const int64_t bytes = parameter_bytes();
  trial.strategy.multiplies_nf4 = true;
  CHECK(trial.run().same_bits(dequantized));
  CHECK(parameter_bytes() < bytes);
}

TEST_CASE("the frozen norms of blocks do not have a large embedding gathered again") {
  DecoderConfig config = tiny_llama();
  config.vocabulary = 100'000;
  Trial trial = Trial(config).on(2, 3, 6);
  const Job job = trial.tune(lora_on_all(*trial.model, /*nf4=*/true)).job();
  for (const Bucket& bucket : job.layout.buckets) {
    if (bucket.entries.front().parameter == 0) CHECK(bucket.entries.size() == 1);
  }
}

}  // namespace shardwise
