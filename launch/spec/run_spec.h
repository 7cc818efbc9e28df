// Everything that is decided about a run before its memory is allocated. It is made in three steps, each of which needs
// the result of the one before:
//
//   read_run()         what the configs and files state           -> StatedRun
//   settle_strategy()  the strategy, given the memory that is free -> SettledJob
//   make_run_spec()    the length and schedule, given the start    -> RunSpec
#pragma once

#include <memory>
#include <optional>
#include <string>

#include "launch/spec/resolved_config.h"

namespace shardwise {

struct SettledJob {
  const StatedRun& stated;
  std::unique_ptr<const Job> job;
  std::string explanation;  // of the planner's choice, if it made one
};

SettledJob job_with(const StatedRun& stated, const Strategy& strategy, std::string explanation = "");

struct RunSpec {
  // None unless a hardware file or `strategy: "auto"` asks for a prediction.
  std::optional<double> predicted_step() const;

  const StatedRun& stated;
  const Job& job;
  const std::string explanation;
  const TrainingState start;
  const TrainingSpec training;
  const ResolvedConfig resolved;
};

RunSpec make_run_spec(const SettledJob& settled, const TrainingState& start = {});

}  // namespace shardwise
