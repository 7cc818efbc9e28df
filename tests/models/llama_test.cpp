#include <fmt/format.h>

#include <fstream>
#include <set>

#include "models/families/llama.h"
#include "models/families/table.h"
#include "models/generator.h"
#include "models/hf/folder.h"
#include "support/catch.h"
#include "support/folders.h"

namespace shardwise {
namespace {

ModelOverrides overrides_of(const std::string& keys) {
  ModelOverrides overrides;
  const Json parsed = parse_own_json(keys);
  for (const auto& item : parsed.items()) overrides[item.key()] = {item.value(), "run.json"};
  return overrides;
}

DecoderConfig read(const std::string& folder_keys, const std::string& overrides = "{}",
                   const std::string& type = "llama") {
  const Scratch folder;
  folder.write("config.json", folder_keys);
  ConfigFile file(folder / "config.json", overrides_of(overrides));
  return read_llama_config(file, type);
}

constexpr const char* stretch =
    R"("factor": 8, "low_freq_factor": 1, "high_freq_factor": 4, "original_max_position_embeddings": 8192)";

}  // namespace

TEST_CASE("published shapes have their published sizes") {
  const auto size = [](const char* keys) {
    return describe_model(std::nullopt, overrides_of(keys)).model.parameter_count();
  };
  CHECK(size(R"({"model_type": "llama"})") == 6'738'415'616);
  CHECK(size(R"({"model_type": "mistral"})") == 7'241'732'096);
  CHECK(size(R"({"model_type": "llama", "vocab_size": 49152, "hidden_size": 576, "intermediate_size": 1536,
    "num_hidden_layers": 30, "num_attention_heads": 9, "num_key_value_heads": 3, "tie_word_embeddings": true})") ==
        134'515'008);
  CHECK(size(R"({"model_type": "phi3"})") == 3'821'079'552);
  CHECK(size(R"({"model_type": "smollm3"})") == 3'075'098'624);
  CHECK(size(R"({"model_type": "gpt_neox"})") == 20'554'567'680);
}

TEST_CASE("both forms of the rope settings are read and an unknown type is refused") {
  const std::string old_form =
      fmt::format(R"({{"rope_theta": 500000, "rope_scaling": {{"type": "llama3", {}}}}})", stretch);
  const std::string new_form =
      fmt::format(R"({{"rope_parameters": {{"rope_type": "llama3", "rope_theta": 5e5, {}}}}})", stretch);
  const std::vector<float> frequencies = read(old_form).rotation.frequencies;
  CHECK(frequencies == read(new_form).rotation.frequencies);
  CHECK(relative_error(frequencies[1], std::pow(5e5, -1.0 / 64)) < 1e-6);
  CHECK(relative_error(frequencies[63], std::pow(5e5, -63.0 / 64) / 8) < 1e-6);
  CHECK(read(new_form, R"({"rope_scaling": null})").rotation.frequencies ==
        read(R"({"rope_theta": 5e5})").rotation.frequencies);
  CHECK(read(R"({"rope_parameters": {"rope_theta": 9}})", R"({"rope_theta": 4})").rotation.frequencies[32] == 0.5);

  const Json saved = describe_model(fixtures() / "llama/model/config.json", {}).config;
  CHECK(saved["rope_theta"] == 5e5);
  CHECK(saved["rope_scaling"]["factor"] == 8);
  CHECK(read(json_text(saved)).rotation.frequencies.size() == 6);

  const auto refusal = [](const char* keys) { return refusal_of([&] { read(keys); }); };
  check_mentions(refusal(R"({"rope_scaling": {"rope_type": "dynamic", "factor": 4}})"),
                 {"config.json: rope_scaling", "dynamic", "llama3"});
  check_mentions(refusal(R"({"rope_scaling": {"rope_type": "longrope", "short_factor": [1]}})"),
                 {"short_factor of 64 numbers"});
  check_mentions(refusal(R"({"rope_scaling": {"rope_type": "llama3", "factor": 4}})"), {"low_freq_factor"});
  check_mentions(refusal(R"({"rope_parameters": {"factor": 4}})"), {"has no factor"});
  check_mentions(refusal(R"({"rope_theta": 1e4, "rope_parameters": {"rope_theta": 5e5}})"), {"Keep one"});
}

TEST_CASE("windows follow each family's keys") {
  const auto windows = [](const char* type, const char* keys) {
    return read(keys, R"({"num_hidden_layers": 2})", type).windows;
  };
  using Windows = std::vector<int64_t>;
  CHECK(windows("llama", R"({"sliding_window": 5})") == Windows{0, 0});
  CHECK(windows("mistral", "{}") == Windows{4096, 4096});
  CHECK(windows("mistral", R"({"sliding_window": null})") == Windows{0, 0});
  CHECK(windows("qwen2", R"({"sliding_window": 5, "max_window_layers": 0})") == Windows{0, 0});
  CHECK(windows("qwen2", R"({"use_sliding_window": true, "sliding_window": 5, "max_window_layers": 1})") ==
        Windows{0, 5});
  CHECK(windows("qwen3", R"({"use_sliding_window": true, "layer_types": ["sliding_attention", "full_attention"]})") ==
        Windows{4096, 0});
}

TEST_CASE("a Llama option that cannot be honoured is refused by name") {
  for (const char* keys :
       {R"({"hidden_act": "mish"})", R"({"num_key_value_heads": 3})", R"({"head_dim": 5})",
        R"({"partial_rotary_factor": 0.5})", R"({"rope_interleaved": true})", R"({"quantization_config": {}})",
        R"({"layer_types": ["linear_attention", "full_attention"]})", R"({"pad_token_id": 101})", R"({"n_embd": 8})"}) {
    const ModelOverrides overrides = overrides_of(keys);
    check_mentions(refusal_of([&] { describe_model(fixtures() / "llama/model/config.json", overrides); }),
                   {"run.json: model." + overrides.begin()->first});
  }
}

TEST_CASE("weights go out in shards and come back") {
  const Path source = fixtures() / "llama/model";
  const ModelDescription description = describe_model(source / "config.json", {});
  const Scratch folder;
  const auto all_values = [&](const StoredWeights& weights, WeightsWriter* writer) {
    std::vector<float> all;
    for (int index = 0; index < std::ssize(weights.parameters()); ++index) {
      for (int64_t first = 0, size = weights.parameters()[index].elements(); first < size; first += 77) {
        std::vector<float> run(std::min<int64_t>(77, size - first));
        weights.source()(index, first, run);
        if (writer != nullptr) writer->write(index, first, run);
        all.insert(all.end(), run.begin(), run.end());
      }
    }
    return all;
  };
  WeightsWriter writer(folder.path(), description.model.parameters, DType::fp32, 9000);
  const std::vector<float> original = all_values({source, description}, &writer);
  writer.finish();
  const Json index = read_json_object(folder / "model.safetensors.index.json");
  CHECK(index["metadata"]["total_size"] == 4 * original.size());
  CHECK(index["weight_map"].size() == load_tensors(source).size());
  CHECK(index["weight_map"]["lm_head.weight"] != index["weight_map"]["model.embed_tokens.weight"]);
  CHECK((all_values({folder.path(), description}, nullptr) == original));
}

TEST_CASE("logits from the cache give PyTorch's loss") {
  const Path fixture = fixtures() / GENERATE("rows", "llama", "mistral", "qwen2", "qwen3", "gemma3_text", "olmo2",
                                             "smollm3", "granite", "gpt_neox", "qwen3_moe", "qwen3_5", "qwen3_5_moe");
  const ModelDescription description = describe_model(fixture / "model/config.json", {});
  const StoredWeights weights(fixture / "expected/final", description);
  const size_t length = read_json_object(fixture / "config.json")["data"]["sequence_length"];
  double sum = 0;
  double targets = 0;
  std::ifstream rows(fixture / "eval.jsonl");
  for (std::string line; std::getline(rows, line);) {
    const Json row = parse_own_json(line);
    const std::vector<int32_t> ids = row["input_ids"];
    const std::vector<int32_t> labels = row.value("labels", ids);
    Generator generator(description.model, weights.source(), DType::fp32, description.vocabulary, 1);
    // A masked prompt is fed at once.
    for (size_t fed = 0, next = 1; next < std::min(ids.size(), length + 1); ++next) {
      if (labels[next] == no_target) continue;
      const std::vector<float> logits = generator.feed(std::span(ids).subspan(fed, next - fed));
      double total = 0;
      for (const double logit : logits) total += std::exp(logit);
      sum += std::log(total) - logits[labels[next]];
      ++targets;
      fed = next;
    }
  }
  const std::string metrics = text_of(fixture / "expected/metrics.jsonl");
  CHECK(std::abs(sum / targets - parse_own_json(metrics.substr(metrics.rfind('{')))["eval_loss"].get<double>()) < 2e-6);
}

TEST_CASE("a text that outgrows LongRoPE's short context gets the logits of one that was fed at once") {
  const ModelDescription description = describe_model(fixtures() / "phi3/model/config.json", {});
  const StoredWeights weights(fixtures() / "phi3/model", description);
  const auto fresh = [&] {
    return Generator(description.model, weights.source(), DType::fp32, description.vocabulary, 1);
  };
  Generator stepwise = fresh();
  std::vector<int32_t> text;
  while (text.size() < 20) {
    text.push_back(static_cast<int32_t>(7 * text.size() % 100));
    CHECK(largest_difference(stepwise.feed({&text.back(), 1}), fresh().feed(text)) < 2e-5);
  }
}

TEST_CASE("the config that each family saves describes the same model") {
  const Path path = fixtures() / GENERATE("gemma3_text", "phi3", "olmo2", "smollm3", "granite", "gpt_neox") / "model";
  const auto logits_by = [&](const Json& config) {
    const Scratch folder;
    const ModelDescription description = describe_model(folder.write("config.json", json_text(config)), {});
    const StoredWeights weights(path, description);
    CHECK(weights.unused().empty());
    return Generator(description.model, weights.source(), DType::fp32, description.vocabulary, 1)
        .feed(std::vector{1, 2, 3, 4, 5, 6, 7});
  };
  const std::vector<float> expected = logits_by(read_json_object(path / "config.json"));
  Json saved = describe_model(path / "config.json", {}).config;
  CHECK(logits_by(saved) == expected);
  saved.erase("rope_parameters");  // as transformers 4 reads it
  CHECK(logits_by(saved) == expected);
}

TEST_CASE("top-k and top-p keep only the likeliest tokens") {
  const std::vector<float> logits{std::log(0.1F), std::log(0.4F), std::log(0.2F), std::log(0.3F)};
  const auto drawn = [&](const Sampling& sampling) {
    std::mt19937_64 random(1);
    std::set<int32_t> tokens;
    for (int draw = 0; draw < 300; ++draw) tokens.insert(choose_token(logits, sampling, random));
    return tokens;
  };
  CHECK(drawn({1}).size() == 4);
  CHECK(drawn({.temperature = 1, .top_k = 3}) == std::set{1, 2, 3});
  CHECK(drawn({.temperature = 1, .top_p = 0.65}) == std::set{1, 3});
  CHECK(drawn({.temperature = 1, .top_p = 0}) == std::set{1});
  CHECK(drawn({.temperature = 1, .top_k = 2, .top_p = 0.55}) == std::set{1});  // 0.4 is over 0.55 of the two
}

TEST_CASE("tokens are drawn by their tempered probabilities") {
  std::mt19937_64 random(1);
  const std::vector<float> logits{0, 2 * std::log(3.0F)};
  CHECK(choose_token(logits, {0}, random) == 1);
  double ones = 0;
  for (int draw = 0; draw < 4000; ++draw) ones += choose_token(logits, {2}, random);
  CHECK(std::abs(ones / 4000 - 0.75) < 0.02);
}

}  // namespace shardwise
