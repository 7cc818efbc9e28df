// Folders that PEFT and bitsandbytes have written; tests/fixtures/make_tuning_fixtures.py made them.
#include "models/hf/peft.h"

#include "models/families/table.h"
#include "models/hf/folder.h"
#include "models/tuning/tuned_weights.h"
#include "support/catch.h"
#include "support/folders.h"

namespace shardwise {
namespace {

// In uneven runs, which start and end within blocks and rows.
std::vector<float> read_unevenly(const TensorSource& source, int64_t elements) {
  std::vector<float> values(elements);
  for (int64_t first = 0; first < elements; first += 101)
    source(first, std::span(values).subspan(first, std::min<int64_t>(101, elements - first)));
  return values;
}

// Compares each quantised projection with the values that bitsandbytes gave, and returns their number.
size_t check_against_bitsandbytes(const Path& folder, const Model& model, const TensorSources& ours) {
  const auto theirs = open_safetensors(folder / "dequantized.safetensors");
  size_t compared = 0;
  for (const Projection& projection : projections_of(model)) {
    if (!theirs.contains(projection.weight())) continue;
    INFO(projection.name);
    const int64_t elements = projection.inputs * projection.outputs;
    std::vector<float> stored(elements);
    theirs.at(projection.weight()).read(0, stored);
    std::vector<float> expected = stored;
    for (int64_t i = 0; projection.conv1d && i < elements; ++i)
      expected[i] = stored[i % projection.outputs * projection.inputs + i / projection.outputs];
    CHECK((bytes_of(read_unevenly(ours.at(projection.weight()), elements)) == bytes_of(expected)));
    ++compared;
  }
  CHECK(compared == theirs.size());
  return compared;
}

std::string refusal_of_adapter_with(const Json& changes) {
  const Scratch scratch;
  Json config = read_json_object(fixtures() / "tuning/qlora/adapter" / adapter_config_name);
  config.update(changes);
  scratch.write(adapter_config_name, json_text(config));
  return refusal_of([&] { read_adapter_config(scratch.path()); });
}

}  // namespace

TEST_CASE("weights that are quantised to NF4 equal bitsandbytes' bit for bit") {
  const auto [base, quantized] = GENERATE(std::pair("llama", "nf4_llama"), std::pair("relu", "nf4_gpt2"));
  const Path folder = fixtures() / base / "model";
  const ModelDescription description = describe_model(folder / "config.json", {});
  const Model& model = description.model;
  const StoredWeights weights(folder, description);
  Tuning tuning;
  for (const Projection& projection : projections_of(model)) tuning.quantized.insert(projection.weight());
  const TensorSources ours = merged_weights(model, tuning, by_tensor(model.parameters, weights.source()), false);
  CHECK(check_against_bitsandbytes(fixtures() / "tuning" / quantized, model, ours) == tuning.quantized.size());
}

TEST_CASE("a bitsandbytes folder is read bit for bit, with double quantisation too") {
  const Path folder = fixtures() / "tuning" / GENERATE("nf4_llama", "nf4_gpt2", "nf4_double");
  const ModelDescription description = describe_model(folder / "config.json", {});
  const StoredWeights weights(folder, description);
  CHECK(weights.unused().empty());
  CHECK_FALSE(description.config.contains("quantization_config"));
  const TensorSources ours = by_tensor(description.model.parameters, weights.source());
  CHECK(check_against_bitsandbytes(folder, description.model, ours) == weights.packed().size());
  CHECK(weights.packed().size() >= 8);
}

TEST_CASE("other kinds of quantised folder are refused") {
  for (const char* kind : {R"({"quant_method": "gptq", "bits": 4})", R"({"load_in_8bit": true})",
                           R"({"load_in_4bit": true, "bnb_4bit_quant_type": "fp4"})", R"({"load_in_4bit": true})"}) {
    const Scratch scratch;
    const Path path = scratch.write("config.json", fmt::format(R"({{"quantization_config": {}}})", kind));
    check_mentions(refusal_of([&] { describe_model(path, {}); }), {"quantization_config", "NF4"});
  }
}

TEST_CASE("the settings of PEFT that shardwise lacks are refused by name") {
  CHECK(refusal_of_adapter_with({{"some_later_setting", nullptr}, {"init_lora_weights", "gaussian"}}) ==
        "(nothing was refused)");
  const Json settings = parse_own_json(R"({"use_dora": true, "bias": "all", "lora_bias": true, "peft_type": "IA3",
      "rank_pattern": {"q_proj": 4}, "alpha_pattern": {"q_proj": 4}, "layers_to_transform": 0, "task_type": "SEQ_2_SEQ_LM",
      "init_lora_weights": "pissa", "trainable_token_indices": [3], "ensure_weight_tying": true, "r": 0,
      "exclude_modules": ["q_proj"], "some_later_setting": 1})");
  for (const auto& setting : settings.items())
    check_mentions(refusal_of_adapter_with({{setting.key(), setting.value()}}),
                   {adapter_config_name, setting.key() + " is"});
}

}  // namespace shardwise
