#include "models/hf/folder.h"
#include "models/families/table.h"

#include <cstdlib>

#include "models/hf/hub.h"
#include "support/catch.h"
#include "support/folders.h"

namespace shardwise {
namespace {

struct TiedFolder {
  StoredWeights open() const { return {folder, describe_model(folder / "config.json", {})}; }
  StoredWeights save_and_open() const {
    save_tensors(folder / "model.safetensors", tensors);
    return open();
  }
  std::string refusal() const {
    return refusal_of([&] { save_and_open(); });
  }

  Scratch scratch;
  Path folder = scratch.copy(fixtures() / "tied/model", "model");
  SavedTensors tensors = load_tensors(folder);
};

}  // namespace

TEST_CASE_METHOD(TiedFolder, "a tensor that is missing or misshapen is refused") {
  tensors["transformer.h.1.mlp.c_fc.weight"].shape = {84, 21};
  check_mentions(refusal(), {"h.1.mlp.c_fc.weight", "[84,21]", "[21,84]"});
  tensors.erase("transformer.h.0.ln_2.bias");
  check_mentions(refusal(), {"lack", "transformer.h.0.ln_2.bias"});
}

TEST_CASE_METHOD(TiedFolder, "names may lack their prefix and buffers are passed over") {
  SavedTensors bare{{"h.0.attn.bias", {{1}, {1}}}, {"h.0.attn.masked_bias", {{1}, {1}}}, {"score.weight", {{1}, {1}}}};
  for (const auto& [name, tensor] : tensors) bare[name.substr(std::string("transformer.").size())] = tensor;
  tensors = bare;
  const StoredWeights weights = save_and_open();
  CHECK(weights.parameters().front().name == "wte.weight");
  CHECK(weights.unused() == std::vector<std::string>{"score.weight"});
}

TEST_CASE_METHOD(TiedFolder, "a stored head must equal the embedding that it is tied to") {
  tensors["lm_head.weight"] = tensors["transformer.wte.weight"];
  CHECK(save_and_open().unused().empty());
  for (size_t at = 0; at < tensors["lm_head.weight"].values.size(); at += 101) {
    tensors["lm_head.weight"] = tensors["transformer.wte.weight"];
    tensors["lm_head.weight"].values[at] += 1;
    check_mentions(refusal(), {"lm_head.weight", "tie_word_embeddings"});
  }
}

TEST_CASE_METHOD(TiedFolder, "a tied embedding may be stored under the head's name") {
  const std::vector<float> embedding = tensors["transformer.wte.weight"].values;
  tensors["lm_head.weight"] = tensors.extract("transformer.wte.weight").mapped();
  const StoredWeights weights = save_and_open();
  std::vector<float> values(embedding.size());
  weights.source()(0, 0, values);
  CHECK(values == embedding);
  CHECK(weights.parameters().front().name == "transformer.wte.weight");
}

TEST_CASE_METHOD(TiedFolder, "shards are read through their index") {
  const SavedTensors first{*tensors.find("transformer.wte.weight")};
  tensors.erase("transformer.wte.weight");
  remove(folder / "model.safetensors");
  save_tensors(folder / "one.safetensors", first, "bf16");
  save_tensors(folder / "two.safetensors", tensors);
  scratch.write("model/model.safetensors.index.json",
                R"({"weight_map": {"a": "one.safetensors", "b": "two.safetensors"}})");
  const StoredWeights weights = open();
  std::vector<float> values(21);
  weights.source()(1, 21, values);
  CHECK(std::ranges::equal(values, std::span(tensors["transformer.wpe.weight"].values).subspan(21, 21)));
  CHECK(weights.type() == DType::bf16);

  scratch.write("model/model.safetensors.index.json", R"({"weight_map": {"a": "../one.safetensors"}})");
  check_mentions(refusal_of([&] { open(); }), {"same folder"});
}

TEST_CASE_METHOD(TiedFolder, "pickled weights get advice") {
  rename(folder / "model.safetensors", folder / "pytorch_model.bin");
  check_mentions(refusal_of([&] { open(); }), {"model.safetensors", "pickled", "save_pretrained"});
}

TEST_CASE("a hub name is found in the cache") {
  const Scratch cache;
  cache.write("models--some-org--tiny/refs/main", "abc123");
  cache.write("models--some-org--tiny/snapshots/abc123/config.json", "{}");
  ::setenv("HF_HUB_CACHE", cache.path().c_str(), 1);  // NOLINT(concurrency-mt-unsafe): one thread
  CHECK(find_model_folder("some-org/tiny") == cache / "models--some-org--tiny/snapshots/abc123");
  ::setenv("HOME", cache.path().c_str(), 1);  // NOLINT(concurrency-mt-unsafe): one thread
  ::setenv("HF_HUB_CACHE", "~", 1);           // NOLINT(concurrency-mt-unsafe): one thread
  CHECK(find_model_folder("some-org/tiny") == cache / "models--some-org--tiny/snapshots/abc123");
  CHECK_FALSE(find_model_folder("some-org/other"));
  check_mentions(missing_model_advice("some-org/other"), {"hf download some-org/other"});
  CHECK(missing_model_advice("a; rm b").find("hf download") == std::string::npos);
}

}  // namespace shardwise
