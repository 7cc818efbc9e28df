// From text and conversations to a model that talks, with the commands that users type.
#include <fmt/format.h>

#include "e2e/program.h"
#include "support/catch.h"

namespace shardwise {
namespace {

struct TinyLlama {
  Words training(const Path& data) const { return {"train", config, "--set", "data.train=" + data.string()}; }
  static Exit generate(const Path& model, const Words& more) {
    return run_process(launcher(0) + Words{"generate", "--model", model} + more);
  }

  Scratch scratch;
  Path config = scratch.write("run.json", R"({
    "model": {"model_type": "llama", "vocab_size": 448, "hidden_size": 32, "intermediate_size": 64,
              "num_hidden_layers": 2, "num_attention_heads": 2, "max_position_embeddings": 64},
    "data": {"tokenizer": "text/qwen"}, "train_micro_batch_size_per_gpu": 2, "max_steps": 150,
    "optimizer": {"params": {"lr": 5e-3}}, "zero_optimization": {"stage": 3}})");
};

}  // namespace

TEST_CASE_METHOD(TinyLlama, "a model learns conversations and then answers and stops") {
  const Path chats = scratch.write("my chats.json", R"([
    {"instruction": "ranks?", "output": "They share."}, {"instruction": "weights?", "output": "Καλημέρα 🙂"}])");
  check_refused(ProgramRun(2, training(chats)).exit, {"data.chat_template", "chatml"});
  const ProgramRun run(2, training(chats), {"data.chat_template=chatml", "max_shard_size=60KB"});
  check_mentions(run.exit.output, {"2 rows", "alpaca; 0 cut", R"(assistant\n⟦They share.<|im_end|>⟧)"});
  CHECK(run.json("final/tokenizer_config.json").at("eos_token") == "<|im_end|>");
  CHECK(run.json("final/config.json").at("eos_token_id") == 422);
  CHECK(exists(run.folder / "final/model.safetensors.index.json"));
  CHECK(generate(run.folder / "final", {"--chat", "--prompt", "ranks?"}).output == "They share.\n");
  CHECK(generate(run.folder / "final", {"--chat", "--prompt", "weights?"}).output == "Καλημέρα 🙂\n");
  CHECK(ProgramRun(0, {"train", run.folder / "resolved_config.json"}, {"train_batch_size=2", "max_steps=1"})
            .exit.status == 0);
}

// Both checkpoints were saved after step 2 of 4 by the release f132c15, and expected.json has that release's later
// losses.
TEST_CASE("a run on conversations that the first release saved goes on") {
  const std::string kind = GENERATE("own", "plain");
  const ProgramRun run(2, {"train", "chats-f132c15/" + kind + ".json"},
                       {"resume_from_checkpoint=chats-f132c15/" + kind});
  const Json expected = read_json_object(fixtures() / "chats-f132c15/expected.json").at(kind);
  const std::vector<Json> lines = run.metrics();
  REQUIRE(lines.size() == 2);
  for (size_t at = 0; at < lines.size(); ++at)
    CHECK(std::abs(lines[at].at("loss").get<double>() - expected.at(at).get<double>()) < 1e-5);
}

TEST_CASE_METHOD(TinyLlama, "text trains as its shard does and is continued") {
  std::string lines;
  for (int line = 0; line < 200; ++line) lines += "The ranks share their weights.\n";
  const Path text = scratch.write("a text.txt", lines);
  const Exit made =
      run_process(launcher(2) + Words{"tokenize", "--tokenizer", "text/qwen", "--output", scratch / "a.bin", text});
  CHECK(occurrences(made.output, "Wrote") == 1);
  check_refused(run_process(launcher(0) + Words{"tokenize", "--tokenizer", "bytes", "--output", scratch / "a.bin",
                                                scratch.write("none.txt", "")}),
                {"none.txt: is empty"});
  const Words settings{"data.eval_fraction=0.2", "data.max_eval_samples=3", "max_steps=60", "data.keep_tail=false"};
  const ProgramRun run(2, training(text), settings);
  check_mentions(run.exit.output, {"3 samples held out"});
  CHECK((run.weights() == ProgramRun(2, training(scratch / "a.bin"), settings).weights()));
  const ProgramRun again(0, {"eval", run.folder / "resolved_config.json"},
                         {"model.from=" + (run.folder / "final").string(), "train_batch_size=2"});
  CHECK(std::abs(again.json("eval.json").at("eval_loss").get<double>() -
                 run.metrics().back().at("eval_loss").get<double>()) < 1e-6);

  const Exit continued = generate(run.folder / "final", {"--prompt", "The ranks", "--max-new-tokens", "999"});
  check_mentions(continued.output, {"The ranks share their weights.\nThe ranks", "context of 64"});
  const auto drawn = [&](const char* seed) {
    return generate(run.folder / "final", {"--prompt", "", "--temperature", "9", "--seed", seed}).output;
  };
  CHECK(drawn("1") == drawn("1"));
  CHECK(drawn("1") != drawn("2"));
  check_refused(generate(run.folder / "final", {"--chat", "--prompt", "a"}), {"--chat"});
  check_refused(generate(run.folder / "final", {"--prompt", lines}), {"context is 64"});
}

TEST_CASE_METHOD(TinyLlama, "a hub name is downloaded with hf once") {
  const Path fake = scratch.write("bin/hf", R"sh(#!/bin/sh
    echo "$2 $4" >> "$HF_HUB_CACHE/calls"
    [ "$2" = org/tiny ] || exit 1
    entry=$HF_HUB_CACHE/models--org--tiny
    mkdir -p "$entry/refs" "$entry/snapshots/abc" && echo abc > "$entry/refs/main"
    cp llama/model/$4 text/qwen/$4 "$entry/snapshots/abc" 2>/dev/null || true)sh");
  permissions(fake, std::filesystem::perms::owner_all);
  const auto with_hub = [&](const char* command, const std::string& name) {
    return run_process(Words{"HF_HUB_OFFLINE=0", "HF_HUB_CACHE=" + scratch.path().string(),
                             fmt::format("PATH={}:{}", fake.parent_path().string(), environment("PATH"))} +
                       launcher(2) +
                       Words{command, "llama/config.json", "--set", "model.from=" + name, "--set",
                             "output_dir=" + (scratch / "out").string()});
  };
  const auto calls = [&](const char* part) { return occurrences(text_of(scratch / "calls"), part); };
  CHECK(with_hub("plan", "org/tiny").status == 0);
  CHECK(calls("safetensors") == 0);
  for (int time = 0; time < 2; ++time) CHECK(with_hub("eval", "org/tiny").status == 0);
  CHECK(calls("safetensors") == 1);
  const Path tokenizer = scratch / "models--org--tiny/snapshots/abc/tokenizer.json";
  remove(tokenizer);
  CHECK(with_hub("eval", "org/tiny").status == 0);
  CHECK(exists(tokenizer));
  check_refused(with_hub("eval", "org/absent"), {"`hf download org/absent` failed"});
  for (const char* path : {"llama/modle", "--help", "a b;c"}) check_refused(with_hub("eval", path), {"no such folder"});
  CHECK(calls("modle") + calls("help") + calls(";") == 0);
}

TEST_CASE("every shipped config plans under every strategy") {
  const Scratch scratch;
  scratch.write("config.json", R"({"n_positions": 2048})");
  int pairs = 0;
  for (const Path& recipe : std::filesystem::directory_iterator(CONFIGS)) {
    if (is_directory(recipe) || recipe.filename() == "schema.json") continue;
    for (const Path& strategy : std::filesystem::directory_iterator(Path(CONFIGS) / "strategies")) {
      const Exit exit = run_process(launcher(0) + Words{"plan", recipe, strategy, "--ranks", "2", "--set",
                                                        "model.from=" + scratch.path().string()});
      INFO(exit.output);
      CHECK(exit.status == 0);
      ++pairs;
    }
  }
  CHECK(pairs >= 32);
}

}  // namespace shardwise
