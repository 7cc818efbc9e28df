// A run as its configs and files state it: the first of three steps to a RunSpec, which run_spec.h lists.
#pragma once

#include <array>
#include <memory>
#include <optional>
#include <string>

#include "launch/hardware/platform.h"
#include "launch/inputs/open_model.h"
#include "launch/inputs/task.h"
#include "launch/spec/output_config.h"
#include "launch/spec/training_config.h"
#include "sharding/planner/planner.h"

namespace shardwise {

// `bench` trains on random tokens, evaluates nothing and writes nothing.
inline constexpr std::array keys_that_bench_leaves_out{
    "data.train",    "data.format",        "data.eval", "data.eval_fraction", "eval_strategy", "load_best_model_at_end",
    "save_strategy", "save_in_background", "trace_step"};

// They stand for the content of files, so a run recognises those after they have moved. Each is empty without its file.
struct Digests {
  std::string weights{};
  std::string adapter{};
  std::string train{};
  std::string eval{};
};

struct StatedRun;
Digests digests_of(const StatedRun& stated, Coverage coverage);

struct StatedRun {
  int64_t batch_size() const { return strategy.batch_size(platform.ranks); }

  Settings settings;
  Mode mode;
  Platform platform;
  OpenModel model;
  OutputOptions output;
  EarlierRun earlier;
  Revisions revisions;       // of the models that came from the hub
  const Workload* workload;  // null unless a program brings its own model
  Data data;
  Strategy strategy;                        // where the search space leaves a choice open, this is only a placeholder
  std::optional<SearchSpace> search_space;  // with `strategy: "auto"`
  MemoryLimits limits;
  std::optional<Path> nvme_path;
  TrainingSpec training;  // of a run that starts at step 0
  DType save_type;
  bool states_save_type;
  std::shared_ptr<const Optimizer> optimizer;  // null for an evaluation
  bool has_own_optimizer;
  Digests digests;  // `plan` has none
};

// Downloads the model and tokenises the data if need be, and reads the headers of the weights. It makes no collective
// call. Without `claimed` hardware, it assumes what `plan` does.
std::unique_ptr<const StatedRun> read_run(const Request& request, const Settings& given,
                                          const std::optional<Hardware>& claimed, const RankInfo& info,
                                          const TokenizingProgress& on_progress = {});

// For a job that is only planned. Unless a hardware file says otherwise, its ranks share this host's `cores`.
std::unique_ptr<const StatedRun> read_planned_run(const Request& request, int rank, int ranks, int cores);

}  // namespace shardwise
