// DeepSpeed's `tensorboard` and `csv_monitor`: a run's curves, over its count of samples, for other tools to read.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "launch/config/settings.h"
#include "launch/output/metrics.h"
#include "launch/output/reporter.h"
#include "sharding/training/training.h"

namespace shardwise {

struct MonitorFolders {
  std::optional<Path> tensorboard{};
  std::optional<Path> csv{};
};
MonitorFolders read_monitor_folders(const LogSettings& logging, const Path& output_dir);

// Only rank 0's monitors have folders. A monitor that cannot write is dropped with a warning, since metrics.jsonl holds
// the same figures.
class Monitors {
 public:
  // A run that resumes after `samples` takes back what was logged beyond them.
  Monitors(const MonitorFolders& folders, const Path& output_dir, int64_t samples, const Reporter& reporter);

  void log_step(const StepReport& report, const Metrics& more);
  void log_evaluation(const Metrics& losses);

 private:
  struct Monitor {
    std::string key;
    std::function<void(const std::string& tag, int64_t samples, double value)> write;
  };

  void log(const std::string& tag, double value);
  void attempt(Monitor& monitor, const std::function<void()>& work);

  std::vector<Monitor> monitors_;
  int64_t samples_;
  const Reporter& reporter_;
};

}  // namespace shardwise
