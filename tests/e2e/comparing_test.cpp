// Looking at runs and at plans: `report`, the rental table, and the hints for a mistyped command.
#include "e2e/workshop.h"

namespace shardwise {

TEST_CASE_METHOD(Workshop, "a report has each run's results and the settings that differ, also while one trains") {
  trained({"output_dir=runs/a", "data.eval=held.jsonl"});
  require_success(shardwise({"train", "run.json", "--output_dir", "runs/b", "--learning_rate", "0.02"}));
  const std::vector<Json> log = lines_of(scratch / "runs/a/metrics.jsonl");
  const Json last = read_json_object(scratch / "runs/a/summary.json").at("final");
  CHECK(last == Json{{"step", 4}, {"loss", log.at(3)["loss"]}, {"eval_loss", log.at(4)["eval_loss"]}});

  remove_all(scratch / "runs/b/final");
  scratch.write("runs/b/metrics.jsonl", text_of(scratch / "runs/b/metrics.jsonl") + R"({"step": 5, "lo)");
  const Exit exit = shardwise({"report", "runs"});
  require_success(exit);
  check_mentions(exit.output,
                 {fmt::format("{:.4f}  {:.4f}", last["loss"].get<double>(), last["eval_loss"].get<double>()),
                  "not finished", "optimizer.params.lr", "0.02", "█"});
  CHECK(occurrences(exit.output, "train_batch_size") == 0);
  check_refused(shardwise({"report", "base"}), {"no metrics.jsonl"});
  check_refused(shardwise({"report", "runs", "--output", "run.json"}), {"is no report"});

  const Words prompt{"--prompt", "1+1", "--max-new-tokens", "4"};
  const Exit of_run = shardwise(Words{"generate", "--model", "runs/a"} + prompt);
  require_success(of_run);
  CHECK(of_run.output == shardwise(Words{"generate", "--model", "runs/a/final"} + prompt).output);
  check_mentions(shardwise(Words{"generate", "--model", "runs/b"} + prompt).output, {"checkpoint of step 4"});
}

TEST_CASE_METHOD(Workshop, "the rental table's ranges hold each card's own plan") {
  const Words plan{"plan", "--model.model_type", "gpt2", "--train_batch_size", "8", "--bf16", "--strategy", "manual"};
  const Words cards{"--hardware", "b200,t4,l40s,rtx5090", "--ranks", "1,2", "--tokens", "1B", "--price", "b200=5"};
  const Json rows = parse_own_json(shardwise(plan + cards + Words{"--json"}).output);
  REQUIRE(rows.size() == 8);
  const Json one = parse_own_json(shardwise(plan + Words{"--hardware", "b200", "--ranks", "2", "--json"}).output);
  const double hours = 1e9 / (8 * 1024) * one["predicted_step_s"].get<double>() / 3600;
  CHECK(std::abs(rows[1]["predicted_hours"][1].get<double>() / (1.5 * hours) - 1) < 1e-9);
  CHECK(std::abs(rows[1]["predicted_cost"][0].get<double>() / (2 * 5 * hours / 1.5) - 1) < 1e-9);
  CHECK(rows[1]["device_bytes"] == one["device_bytes"]);
  check_mentions(shardwise(plan + cards).output, {"predicted hours", "refused", "no bf16", "needs --price"});
  CHECK(parse_own_json(shardwise(plan + cards + Words{"--json", "--memory_limit", "1GiB"}).output)[0]["fits"] == false);
  check_refused(shardwise(plan + Words{"--hardware", "h100", "--price", "a100=1"}), {"--price is for a100"});
}

TEST_CASE_METHOD(Workshop, "a split of a single file is refused") {
  check_refused(train({R"(data.train={"path": "rows.jsonl", "split": "test"})"}), {"rows.jsonl", "no splits"});
}

TEST_CASE_METHOD(Workshop, "a mistyped command or flag gets a hint") {
  check_refused(shardwise({"trian", "run.json"}), {"Did you mean train?"});
  check_refused(shardwise({"train", "run.json", "--rank", "2"}), {"Did you mean --ranks?"});
  check_refused(shardwise({"train", "run.json", "--lerning_rate=1"}), {"Did you mean --learning_rate?"});
  check_refused(shardwise({"generate", "--model", "base", "--promt", "a"}), {"Did you mean --prompt?"});
}

}  // namespace shardwise
