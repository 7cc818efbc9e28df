// A run's output_dir and the files in it. Only rank 0 has one.
#pragma once

#include <chrono>
#include <cstdint>
#include <functional>
#include <optional>
#include <set>
#include <vector>

#include "launch/inputs/earlier_run.h"
#include "launch/output/metrics.h"
#include "runtime/io/file.h"
#include "runtime/io/json.h"
#include "sharding/training/training.h"

namespace shardwise {

// Makes the folder if need be, and refuses one that cannot be written.
void prepare_output_dir(const Path& folder);

// Whatever an earlier run left, and this one would replace, is moved into a folder of its own.
class RunFolder {
 public:
  // Locks the folder against other runs. Unless `may_resume`, it refuses one that holds a run.
  RunFolder(Path folder, bool may_resume);

  // Where the folder is now. A run follows one that is moved, and leaves alone whatever takes its place. It throws if
  // the folder has been removed.
  Path place() const;

  bool has_final() const { return exists(folder_ / "final"); }
  // The summary of the run that wrote final/. Empty if it is missing or damaged.
  Json summary() const;
  // The steps of its checkpoints, in rising order.
  std::vector<int64_t> checkpoints() const;

  struct Start {
    std::optional<Path> aside{};      // where files were moved
    bool evaluated = false;           // the step that it goes on from has its evaluation in the log
    std::vector<Json> evaluations{};  // the log's evaluations at steps that have a checkpoint
  };
  // Readies the folder for a run that starts afresh, or that goes on after `step` of the run that it holds.
  Start begin(const Json& config, std::optional<int64_t> step);

  void log_step(const StepReport& report, const Metrics& more);
  void log_evaluation(int64_t step, const Metrics& losses);
  void sync_log() const;
  // The last step and its loss, and the figures of the last evaluation, from the whole log.
  const Json& last_figures() const { return last_figures_; }

  // Removes the files of all but the newest checkpoints and the `best`, and no file that a checkpoint's manifest does
  // not list.
  void prune(int64_t kept, int64_t best) const;

  // The folder that becomes final/. It is removed unless it has been published.
  class PartialFinal {
   public:
    explicit PartialFinal(const RunFolder& run);
    PartialFinal(const PartialFinal&) = delete;
    PartialFinal& operator=(const PartialFinal&) = delete;
    ~PartialFinal();

    const Path& path() const { return path_; }
    // Also writes summary.json. Returns the path of final/.
    Path publish(const Json& summary) const;

   private:
    const RunFolder& run_;
    Path path_;
  };

 private:
  std::optional<Path> put_aside(const std::vector<Path>& paths, const char* name) const;
  void keep_log_up_to(int64_t step, Start& start);
  void log(const OrderedJson& line);
  void remember(const Json& line);

  Path folder_;
  File lock_;
  File handle_;                                  // of the folder itself
  mutable std::set<int64_t> whole_checkpoints_;  // whose manifests prune() has read. Saves never overlap
  std::optional<File> metrics_;
  int64_t metrics_bytes_ = 0;
  Json last_figures_ = Json::object();
  double earlier_seconds_ = 0;  // up to the step that this start goes on from
  std::chrono::steady_clock::time_point begun_;
};

}  // namespace shardwise
