// A folder in which a user works: with a tiny base model that reads bytes, and a few rows.
#pragma once

#include <fmt/format.h>

#include "e2e/program.h"
#include "support/catch.h"

namespace shardwise {

struct Workshop {
  Workshop() {
    scratch.copy(fixtures() / "runs-358b838/base", "base");
    scratch.write("rows.jsonl", rows(0, 16));
    scratch.write("held.jsonl", rows(100, 104));
    scratch.write("run.json", R"({"model": {"from": "base"}, "data": {"train": "rows.jsonl"}, "train_batch_size": 4,
      "optimizer": {"params": {"lr": 0.01}}, "threads": 1, "output_dir": "out"})");
  }

  static std::string rows(int first, int end) {
    std::string text;
    for (int row = first; row < end; ++row)
      text += fmt::format("{{\"prompt\": \"{}+1\", \"completion\": \"={}\"}}\n", row, row + 1);
    return text;
  }

  // `environment` has words such as NAME=VALUE.
  Exit shardwise(const Words& arguments, const Words& environment = {}) const {
    return run_process(Words{"env", "-C", scratch.path()} + environment + launcher(0) + arguments);
  }
  Exit run(const char* command, const Words& assignments, const Words& environment = {}) const {
    Words arguments{command, "run.json"};
    for (const std::string& assignment : assignments) arguments = arguments + Words{"--set", assignment};
    return shardwise(arguments, environment);
  }
  Exit train(const Words& assignments = {}) const { return run("train", assignments); }
  // It requires that the run ends well, and returns what it printed.
  std::string trained(const Words& assignments = {}) const {
    const Exit exit = train(assignments);
    require_success(exit);
    return exit.output;
  }
  double loss_of(const std::string& model, const Words& more = {}) const {
    require_success(run("eval", Words{"model.from=" + model, "data.eval=held.jsonl", "output_dir=eval"} + more));
    return read_json_object(scratch / "eval/eval.json").at("eval_loss");
  }
  double reported_loss(const std::string& folder = "out") const {
    return lines_of(scratch / folder / "metrics.jsonl").back().at("eval_loss");
  }

  Scratch scratch;
};

}  // namespace shardwise
