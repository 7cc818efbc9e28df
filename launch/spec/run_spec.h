// Everything that is decided about a run before its memory is allocated. read_run() makes it from the settings and the
// files. Two things are known only later, and change it then:
//
//   settle()    the strategy, once the free memory is known
//   start_at()  the step at which the run resumes, on which its length and schedule depend
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <string>

#include "launch/hardware/platform.h"
#include "launch/inputs/open_model.h"
#include "launch/inputs/task.h"
#include "launch/spec/output_config.h"
#include "launch/spec/resolved_config.h"
#include "launch/spec/training_config.h"
#include "sharding/planner/planner.h"

namespace shardwise {

// `bench` trains on random tokens, evaluates nothing and writes nothing.
inline constexpr std::array keys_that_bench_leaves_out{"data.train",
                                                       "data.format",
                                                       "data.eval",
                                                       "data.eval_fraction",
                                                       "data.eval_samples",
                                                       "eval_strategy",
                                                       "load_best_model_at_end",
                                                       "save_strategy",
                                                       "save_in_background",
                                                       "trace_step"};

// They stand for the content of files, so that a run recognises the files after they have moved. Each is empty if the
// run has no such file.
struct Digests {
  std::string weights{};
  std::string adapter{};
  std::string train{};
  std::string eval{};
  std::string reference{};
};

// Its job points into it, so it stays where it is.
struct RunSpec {
  // This rank's job under another strategy.
  std::unique_ptr<const Job> job_with(const Strategy& strategy) const;
  void settle(const Strategy& strategy, std::string its_explanation = "");
  void start_at(const TrainingState& state);

  bool has_own_optimizer() const { return workload != nullptr && workload->optimizer; }
  // None unless a hardware file or `strategy: "auto"` asks for a prediction.
  std::optional<double> predicted_step() const;
  Digests digests_of(Coverage coverage) const;

  // What is read.
  Settings settings;
  Command command;
  const Workload* workload;  // null unless a program brings its own model
  Mode mode;
  Platform platform;
  OpenModel model;
  Data data;
  EarlierRun earlier;
  std::optional<Path> reference{};  // DPO's reference model, unless that is the start of the training
  Revisions revisions{};            // of the models that came from the hub
  Digests digests{};                // `plan` has none

  // What the settings ask for.
  std::shared_ptr<const Optimizer> optimizer{};
  Strategy stated_strategy{};                 // It has placeholders where the search space leaves a choice open.
  std::optional<SearchSpace> search_space{};  // with `strategy: "auto"`
  MemoryLimits limits{};
  std::optional<Path> nvme_path{};
  OutputOptions output{};

  // What follows from the strategy and the start.
  std::unique_ptr<const Job> job{};
  std::string explanation{};  // of the planner's choice, if it made one
  TrainingState start{};
  TrainingSpec training{};
  ResolvedConfig resolved{};
};

// Downloads the model and tokenises the data if need be, and reads the headers of the weights. It makes no collective
// call. Without `claimed` hardware, it assumes what `plan` does.
std::unique_ptr<RunSpec> read_run(const Settings& given, const RunRequest& request,
                                  const std::optional<Hardware>& claimed, const RankInfo& info,
                                  const TokenizingProgress& on_progress = {});

// For a job that is only planned. Unless a hardware file says otherwise, its ranks share this host's `cores`.
std::unique_ptr<RunSpec> read_planned_run(const Settings& settings, const RunRequest& request, int rank, int ranks,
                                          int cores);

}  // namespace shardwise
