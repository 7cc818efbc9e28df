// final/ holds a sound model with all that its source had, or the run says why not.
#include <fmt/format.h>

#include "e2e/long_run.h"
#include "support/catch.h"

namespace shardwise {
namespace {

// A stored model of 448 tokens with the fixtures' tokenizer of Llama 3's kind, whose start is 421 and whose end is 420.
struct StoredModel {
  StoredModel() {
    require_success(fresh.exit);
    for (const char* name : {"config.json", "generation_config.json"}) {
      Json values = exists(model / name) ? read_json_object(model / name) : Json{{"temperature", 0.6}};
      values.update({{"bos_token_id", 1}, {"eos_token_id", {420, 7}}});
      write_json(model / name, values);
    }
  }
  ProgramRun train(const Words& more) const {
    return {0, {"train", config}, Words{"model=null", "model.from=" + model.string(), "data.tokenizer=null"} + more};
  }

  Scratch scratch;
  Path rows = scratch.write("rows.jsonl", R"({"prompt": "The ranks", "completion": " share"})");
  Path chats = scratch.write("chats.jsonl", R"({"instruction": "The ranks", "output": "share"})");
  Path config = scratch.write("run.json", json_text({{"model", {{"n_layer", 1}, {"n_embd", 12}, {"vocab_size", 448}}},
                                                     {"data", {{"train", rows}, {"tokenizer", "text/llama3"}}},
                                                     {"max_steps", 1}}));
  ProgramRun fresh{0, {"train", config}};
  Path model = scratch.copy(fresh.folder / "final", "model");
};

}  // namespace

TEST_CASE_METHOD(StoredModel, "final/ keeps the generation config and every end token, and agrees with the tokenizer") {
  CHECK(fresh.json("final/config.json").at("bos_token_id") == 421);
  CHECK(fresh.json("final/config.json").at("eos_token_id") == 420);
  CHECK(train({"data.tokenizer=text/llama3"}).json("final/generation_config.json") ==
        Json{{"temperature", 0.6}, {"bos_token_id", 421}, {"eos_token_id", {420, 7}}});
  const ProgramRun chat = train({"data.train=" + chats.string(), "data.chat_template=llama3"});
  for (const char* name : {"final/config.json", "final/generation_config.json"})
    CHECK(chat.json(name).at("eos_token_id") == Json{424, 420, 7});
}

TEST_CASE_METHOD(StoredModel, "stored weights without their tokenizer are refused for text and take rows of ids") {
  const Words ids{
      "data.train=" +
      scratch.write("ids.jsonl", R"({"input_ids": [421, 64, 65], "completion_mask": [0, 0, 1], "id": 1})").string()};
  check_mentions(train(ids).exit.output, {"<|begin_of_text|>a⟦b⟧", "ignored    the field id"});
  remove(model / "tokenizer.json");
  check_refused(train({}).exit, {"data.tokenizer", "has none for its 448 tokens"});
  require_success(train({"data.tokenizer=bytes"}).exit);
  check_mentions(train(ids).exit.output, {"421 64⟦ 65⟧", "Trained"});
}

TEST_CASE_METHOD(StoredModel, "a start token outside the vocabulary is refused") {
  check_refused(ProgramRun(0, {"train", config}, {"model.vocab_size=421"}).exit, {"start token has the id 421"});
}

TEST_CASE_METHOD(StoredModel, "conversations need Jinja2 only until they are in the cache") {
  const auto start = [&](const char* python, const char* folder) {
    return run_process(Words{std::string("SHARDWISE_PYTHON=") + python} + launcher(0) +
                       Words{"train", config, "--set", "data.train=" + chats.string(), "--set",
                             "data.chat_template=chatml", "--set", "data.cache_dir=" + (scratch / "cache").string(),
                             "--set", "output_dir=" + (scratch / folder).string()});
  };
  check_refused(start("/bin/false", "a"), {"apt-get install python3-jinja2", "pip install jinja2"});
  require_success(start("", "b"));
  require_success(start("/bin/false", "c"));
}

TEST_CASE("a run that has diverged at its end fails, and keeps its last sound checkpoint") {
  const LongRun run(
      {"optimizer.params.lr=1e12", "scheduler=null", "data.eval=null", "save_steps=1", "save_total_limit=1"});
  for (int time = 0; time < 2; ++time) {
    const Exit exit = run.start(2);
    CHECK(exit.status == 1);
    check_mentions(exit.output, {"has diverged"});
  }
  CHECK_FALSE(exists(run.folder / "final"));
  CHECK(exists(run.folder / "checkpoint-1"));
  check_mentions(LongRun({"optimizer.params.lr=1e30", "scheduler=null", "max_steps=1"}).start(0).output,
                 {"error: the evaluation loss", "diverged"});
}

TEST_CASE("weights that overflow save_dtype are not written") {
  const LongRun run({"optimizer.params.lr=1e5", "scheduler=null", "data.eval=null", "max_steps=1"});
  const Exit exit = run.start(2, {"save_dtype=fp16"});
  CHECK(exit.status == 1);
  check_mentions(exit.output, {"does not fit fp16", "save_dtype"});
  CHECK_FALSE(exists(run.folder / "final"));
  check_mentions(run.start(2).output, {"No step was left to train"});
}

TEST_CASE("a finished run without a checkpoint notices other data under the same name") {
  const LongRun run({"save_steps=0"});
  const Path ids = run.scratch.write("a.bin", text_of(fixtures() / "tied/train.bin"));
  const Words data{"data.train=" + ids.string()};
  check_mentions(run.run(0, data).start(0, data).output, {"already finished", "no checkpoint to go on from"});
  check_refused(run.start(0, data + Words{"save_dtype=bf16"}), {"save_dtype is bf16, but was fp32"});
  run.scratch.write("a.bin", text_of(fixtures() / "tied/eval.bin"));
  check_refused(run.start(0, data), {"data.train gives other tokens"});
}

TEST_CASE("a finished run writes final/ anew for another save_dtype, even with its resolved config emptied") {
  const LongRun run;
  run.run(0).scratch.write("out/resolved_config.json", "");
  run.run(0, {"save_dtype=bf16"});
  CHECK(read_json_object(run.folder / "final/config.json").at("dtype") == "bfloat16");
  CHECK(exists(run.folder / "earlier-1/final/model.safetensors"));
}

}  // namespace shardwise
