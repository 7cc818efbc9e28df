#include <numeric>

#include "models/description.h"
#include "models/families/table.h"
#include "runtime/weights.h"
#include "support/catch.h"
#include "support/folders.h"

namespace shardwise {
namespace {

ModelDescription fresh(const Json& keys) {
  ModelOverrides overrides;
  for (const auto& item : keys.items()) overrides[item.key()] = {item.value(), "run.json"};
  return describe_model(std::nullopt, overrides);
}

}  // namespace

TEST_CASE("the default GPT-2 has the published size") {
  const ModelDescription gpt2 = fresh(Json::object());
  CHECK(gpt2.model.parameter_count() == 124'439'808);
  CHECK(fresh({{"tie_word_embeddings", false}}).model.parameter_count() == 124'439'808 + 50257 * 768);
  double flops = 0;
  for (const auto& unit : gpt2.model.units) {
    flops += unit->flops_per_token(Phase::backward, Recompute::none, 1024);
    if (unit != gpt2.model.units.back()) flops += unit->flops_per_token(Phase::forward, Recompute::none, 1024);
  }
  CHECK(relative_error(flops, 0.80e9) < 0.005);
}

TEST_CASE("a fresh model has no dropout and a folder's has transformers' default") {
  CHECK(fresh(Json::object()).config["attn_pdrop"] == 0);
  const Scratch folder;
  folder.write("config.json",
               R"({"model_type": "gpt2", "resid_pdrop": 0.2, "own_key": 3, "vocab_size": 300, "eos_token_id": 50256})");
  const Json config = describe_model(folder / "config.json", {}).config;
  CHECK(config["attn_pdrop"] == 0.1);
  CHECK(config["resid_pdrop"] == 0.2);
  CHECK(config["own_key"] == 3);
  CHECK(config["eos_token_id"] == 50256);
}

TEST_CASE("fresh weights do not depend on the threads that draw them") {
  const Model model = fresh({{"n_layer", 1}, {"n_embd", 256}, {"n_head", 2}, {"vocab_size", 300}}).model;
  std::vector<float> alone(50'001);
  std::vector<float> together(alone.size());
  for (int64_t first = 0; first < std::ssize(alone); first += 7)
    fresh_weights(model, 1)(0, 3 + first, std::span(alone).subspan(first, 7));
  fresh_weights(model, 1, /*threads=*/5)(0, 3, together);
  CHECK(together == alone);
}

TEST_CASE("fresh weights are drawn as transformers draws them") {
  const Model model =
      fresh({{"n_layer", 8}, {"n_embd", 256}, {"n_head", 2}, {"vocab_size", 300}, {"initializer_range", 0.04}}).model;
  const WeightSource source = fresh_weights(model, 1);
  for (int index = 0; index < 14; ++index) {
    const Parameter& parameter = model.parameters[index];
    std::vector<float> values(parameter.elements());
    source(index, 0, values);
    INFO(parameter.name);
    if (parameter.shape.size() == 1) {
      CHECK(std::ranges::count(values, parameter.name.ends_with("weight") ? 1 : 0) == parameter.elements());
      continue;
    }
    const double deviation = parameter.name.find("c_proj") != std::string::npos ? 0.01 : 0.04;
    const auto moment = [&](int power) {
      double sum = 0;
      for (const float value : values) sum += std::pow(value / deviation, power);
      return sum / static_cast<double>(values.size());
    };
    CHECK(std::abs(moment(1)) < 0.02);
    CHECK(std::abs(moment(2) - 1) < 0.03);
    CHECK(std::abs(moment(4) - 3) < 0.2);

    std::vector<float> part(10);
    source(index, 33, part);
    CHECK(std::ranges::equal(part, std::span(values).subspan(33, 10)));
    fresh_weights(model, 2)(index, 33, part);
    CHECK(part[0] != values[33]);
  }
}

TEST_CASE("the end token lies in the vocabulary") {
  CHECK(fresh(Json::object()).end_token == 50256);
  CHECK(fresh({{"vocab_size", 257}}).end_token == 256);
  CHECK(fresh({{"vocab_size", 257}}).config["eos_token_id"] == 256);
  CHECK(fresh({{"eos_token_id", nullptr}}).end_token == std::nullopt);
  CHECK(fresh({{"eos_token_id", {7, 8}}}).end_token == 7);
  CHECK(fresh({{"vocab_size", 256}}).end_token == std::nullopt);
  CHECK(fresh({{"vocab_size", 256}, {"eos_token_id", 10}}).end_token == 10);
}

TEST_CASE("a model option that cannot be honoured is refused") {
  const auto refusal = [](const Json& keys) { return refusal_of([&] { fresh(keys); }); };
  check_mentions(refusal({{"activation_function", "mish"}}),
                 {"run.json", "model.activation_function", "mish", "gelu_new"});
  check_mentions(refusal({{"add_cross_attention", true}}), {"add_cross_attention"});
  check_mentions(refusal({{"pruned_heads", {{"0", {1}}}}}), {"pruned_heads"});
  check_mentions(refusal({{"model_type", "gemma"}}), {"model_type", "gpt2"});
  check_mentions(refusal({{"n_head", 5}}), {"n_head is 5", "768"});
  check_mentions(refusal({{"n_embd", 100}}), {"n_embd is 100", "12"});
  check_mentions(refusal({{"n_layers", 2}}), {"model.n_layers", "Did you mean model.n_layer?"});
  check_mentions(refusal({{"hidden_size", 64}}), {"hidden_size", "n_embd"});
  check_mentions(refusal({{"n_layer", 2.5}}), {"whole number"});
  check_mentions(refusal({{"attn_pdrop", 1}}), {"attn_pdrop", "below 1"});
  check_mentions(refusal({{"vocab_size", 100}, {"eos_token_id", 100}}), {"eos_token_id", "99"});
}

}  // namespace shardwise
