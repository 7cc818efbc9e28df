// Runs as the Trainer's users have them: epochs, several sets, the best checkpoint, added tokens and uneven rows.
#include <fmt/format.h>
#include <fmt/ranges.h>

#include "data/tokenizer/tokenizer.h"
#include "e2e/long_run.h"
#include "support/catch.h"

namespace shardwise {
namespace {

std::vector<int64_t> evaluated_steps(const Path& folder) {
  std::vector<int64_t> steps;
  for (const Json& line : lines_of(folder / "metrics.jsonl")) {
    if (line.contains("eval_loss")) steps.push_back(line["step"]);
  }
  return steps;
}

double eval_loss_of(const Path& model, const Words& more = {}) {
  return ProgramRun(0, {"eval", "tied/config.json"}, Words{"model.from=" + model.string()} + more)
      .json("eval.json")
      .at("eval_loss");
}

}  // namespace

TEST_CASE("evaluations and saves follow the steps in which epochs end, and the metrics count on across a resume") {
  const LongRun run({"eval_strategy=epoch", "save_strategy=epoch", "save_total_limit=9", "max_steps=11"});
  run.run_to(4, 2);
  check_mentions(run.start(0).output, {"after step 4", "all 11 steps take about"});
  CHECK(evaluated_steps(run.folder) == std::vector<int64_t>{4, 7, 11});  // 41 samples, 12 a step
  CHECK(run.checkpoints() == Words{"11", "4", "7"});
  double elapsed = 0;
  for (const Json& line : lines_of(run.folder / "metrics.jsonl")) {
    if (!line.contains("loss")) continue;
    CHECK(line.at("tokens") == line["step"].get<int>() * 12 * 13);
    CHECK(line.at("epoch") == line["step"].get<double>() * 12 / 41);
    CHECK(line.at("elapsed_s") > std::exchange(elapsed, line["elapsed_s"]));
  }
}

TEST_CASE("the best checkpoint outlasts later ones and a resume, and becomes final") {
  // So high a rate overfits within the run.
  const LongRun run({"load_best_model_at_end=true", "save_total_limit=1", "save_steps=5", "scheduler=null",
                     "max_steps=30", "optimizer.params.lr=0.03"});
  run.run_to(25, 2);
  run.run(2, {"zero_optimization.stage=3"});
  Json best = {{"eval_loss", INFINITY}};
  for (const Json& line : lines_of(run.folder / "metrics.jsonl")) {
    if (line.value("eval_loss", INFINITY) < best["eval_loss"]) best = line;
  }
  REQUIRE(best["step"] < 25);
  CHECK(read_json_object(run.folder / "summary.json")["best"]["step"] == best["step"]);
  CHECK(run.checkpoints().size() == 2);
  CHECK(exists(run.folder / ("checkpoint-" + json_text(best["step"]))));
  CHECK(std::abs(eval_loss_of(run.folder / "final") - best["eval_loss"].get<double>()) < 2e-6);
}

TEST_CASE("each of several evaluation sets gets the loss that it has alone") {
  const ProgramRun run(2, {"train", "tied/config.json"},
                       {"data.eval.held=tied/eval.bin", "data.eval.rows=llama/eval.jsonl",
                        "load_best_model_at_end=true", "metric_for_best_model=rows_loss", "eval_steps=8"});
  const Json last = run.metrics().back();
  const double held = eval_loss_of(run.folder / "final");
  const double rows = eval_loss_of(run.folder / "final", {"data.eval=llama/eval.jsonl"});
  CHECK(std::abs(last.at("eval_held_loss").get<double>() - held) < 2e-6);
  CHECK(std::abs(last.at("eval_rows_loss").get<double>() - rows) < 2e-6);
  CHECK((last["eval_loss"] > std::min(held, rows) && last["eval_loss"] < std::max(held, rows)));
  CHECK(run.json("summary.json")["best"]["loss"] == last["eval_rows_loss"]);
}

TEST_CASE("a packed mixture of a stream and rows resumes bit for bit, and not with other weights") {
  const auto mixed = [](int weight) {
    return fmt::format(R"(data.train=[{{"path": "tied/train.bin", "weight": {}}}, "llama/train.jsonl"])", weight);
  };
  const Words settings{mixed(3), "reproducible=true", "micro_batch_tokens=30", "train_micro_batch_size_per_gpu=null"};
  const LongRun parted(settings);
  parted.run_to(4, 3);
  check_refused(parted.start(0, {mixed(2)}), {"data.train"});
  check_mentions(parted.start(2).output, {"75% from 41 samples", "25% from 13 rows"});
  CHECK(parted.outcome() == LongRun(settings).run(0).outcome());
}

TEST_CASE("one long row among short ones does not size the micro-batch") {
  const Scratch scratch;
  std::string rows;
  for (int row = 0; row < 100; ++row)
    rows += fmt::format("{{\"input_ids\": {}}}\n", std::vector(row == 50 ? 450 : 10 + row % 9, row));
  const auto activations = [&](const char* setting) {
    const Exit exit =
        run_process(launcher(0) + Words{"plan", "llama/config.json", "--json", "--set", "train_batch_size=32", "--set",
                                        "data.eval=null", "--set",
                                        "data.train=" + scratch.write("rows.jsonl", rows).string(), "--set", setting});
    require_success(exit);
    return parse_own_json(exit.output)["device"]["activations"].get<int64_t>();
  };
  const int64_t by_rows = activations("strategy=manual");
  CHECK(10 * activations("micro_batch_tokens=512") < by_rows);
  CHECK(10 * activations("strategy=auto") < by_rows);
  check_refused(ProgramRun(0, {"train", "llama/config.json"}, {"micro_batch_tokens=100"}).exit,
                {"micro_batch_tokens", "longest row"});
}

TEST_CASE("max_length counts a row's tokens as TRL does") {
  const ProgramRun ours(0, {"train", "llama/config.json"}, {"data.sequence_length=19"});
  CHECK(without_speed(
            ProgramRun(0, {"train", "llama/config.json"}, {"data.sequence_length=null", "max_length=20"}).metrics()) ==
        without_speed(ours.metrics()));
}

TEST_CASE("added tokens get ids, rows that start as the mean, and a place in the saved tokenizer") {
  const Scratch scratch;
  const Path rows = scratch.write("rows.jsonl", R"({"prompt": "a<tool>", "completion": "<stop>b"})");
  const Words common{"data.eval=null", "data.train=" + rows.string(), "data.sequence_length=null", "scheduler=null",
                     "max_steps=1"};
  const int64_t size = Tokenizer::open(fixtures() / "text/qwen", {}).size();
  const ProgramRun base(0, {"train", "qwen3/config.json"},
                        common + Words{"model=null",
                                       "model=" + json_text(Json{{"model_type", "llama"},
                                                                 {"vocab_size", size},
                                                                 {"hidden_size", 8},
                                                                 {"intermediate_size", 8},
                                                                 {"num_hidden_layers", 1},
                                                                 {"num_attention_heads", 2}}),
                                       "data.tokenizer=text/qwen"});
  SavedTensors before = base.weights();
  before.at("model.norm.weight").values[0] = 0;  // the one weight that so small a rate changes
  save_tensors(base.folder / "final/model.safetensors", before);
  const Words adding =
      common + Words{"model.from=" + (base.folder / "final").string(), "optimizer.params.lr=1e-30",
                     R"(data.add_special_tokens={"eos_token": "<stop>", "additional_special_tokens": ["<tool>"]})"};
  const ProgramRun run(2, {"train", "qwen3/config.json"}, adding);
  const SavedTensors after = run.weights();
  for (const char* name : {"model.embed_tokens.weight", "lm_head.weight"}) {
    std::vector<float> expected = before.at(name).values;
    expected.resize((size + 2) * 8);
    for (int64_t at = 0; at < size * 8; ++at) {
      for (const int64_t row : {size, size + 1}) expected[row * 8 + at % 8] += expected[at] / static_cast<float>(size);
    }
    CHECK(largest_difference(after.at(name).values, expected) < 1e-7);
  }
  const Tokenizer saved = Tokenizer::open(run.folder / "final", {});
  CHECK(saved.end_token() == size);
  CHECK(saved.text_of(static_cast<int32_t>(size + 1)) == "<tool>");
  CHECK(read_json_object(run.folder / "final/config.json")["eos_token_id"] == size);

  check_refused(ProgramRun(0, {"train", "qwen3/config.json"}, adding + Words{"lora.r=2"}).exit,
                {"data.add_special_tokens", R"(["embed_tokens", "lm_head"])"});
  const ProgramRun adapter(
      0, {"train", "qwen3/config.json"},
      adding + Words{R"(lora.modules_to_save=["embed_tokens", "lm_head"])", "lora.allow_changed_base=true"});
  require_success(adapter.exit);
  require_success(run_process(launcher(0) + Words{"export", "--merge", adapter.folder / "final", scratch / "merged"}));
  for (const auto& [name, tensor] : load_tensors(scratch / "merged"))
    CHECK(largest_difference(tensor.values, after.at(name).values) < 1e-29);
  check_refused(ProgramRun(0, {"train", "qwen3/config.json"},
                           adding + Words{R"(lora.modules_to_save=["embed_tokens", "lm_head"])"})
                    .exit,
                {"answers end with \"<stop>\"", "lora.allow_changed_base"});
}

}  // namespace shardwise
