// The CSV monitor, and what both monitors share. tests/other_tools.py has TensorBoard read its own files.
#include <fmt/format.h>

#include "e2e/long_run.h"
#include "support/catch.h"

namespace shardwise {

TEST_CASE("csv_monitor holds each step's loss once after a resume") {
  LongRun run({"csv_monitor.enabled=true", "csv_monitor.job_name=job", "save_steps=4", "save_total_limit=9"});
  run.settings.push_back("csv_monitor.output_path=" + run.scratch.path().string());
  run.run_to(6, 2);
  remove_all(run.folder / "checkpoint-6");
  run.run(2);
  std::string expected = "step,train_loss\n";
  for (const Json& line : lines_of(run.folder / "metrics.jsonl")) {
    if (line.contains("loss"))
      expected += fmt::format("{},{}\n", 12 * line["step"].get<int>(), line["loss"].get<double>());
  }
  CHECK(text_of(run.scratch / "job/Train_Samples_train_loss.csv") == expected);
  CHECK(occurrences(text_of(run.scratch / "job/Eval_Samples_eval_loss.csv"), "\n") == 11);
}

TEST_CASE("a run that resumes leaves another's rows in a shared CSV file") {
  const Scratch logs;
  const Words settings{"csv_monitor.enabled=true", "csv_monitor.output_path=" + logs.path().string()};
  const Path file = logs / "DeepSpeedJobName/Train_Samples_train_loss.csv";
  const LongRun first(settings);
  first.run_to(3, 0);
  LongRun(settings).run(0, {"seed=7"});
  const std::string before = text_of(file);
  first.run(0, {"max_steps=4"});
  CHECK(text_of(file).starts_with(before + "step,train_loss\n48,"));
  check_refused(first.start(0, {"csv_monitor.job_name=../up"}), {"csv_monitor.job_name", "within"});
}

TEST_CASE("a monitor never costs a run") {
  const ProgramRun run(0, {"train", "tied/config.json"},
                       {R"(tensorboard={"enabled": true, "output_path": "/dev/null/a", "flush": 3})", "csv_monitor=1"});
  CHECK(run.exit.status == 0);
  CHECK(occurrences(run.exit.output, "tensorboard cannot write") == 1);
  check_mentions(run.exit.output, {"no effect", "csv_monitor", "tensorboard.flush"});
}

}  // namespace shardwise
