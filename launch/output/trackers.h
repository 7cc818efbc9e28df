// W&B, MLflow and trackio. Each has a Python process that follows metrics.jsonl, so no step ever waits for one.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "launch/config/settings.h"
#include "launch/output/reporter.h"
#include "runtime/io/python.h"

namespace shardwise {

// The services among these three that the config asks for.
std::vector<std::string> read_trackers(const LogSettings& logging);

class Trackers {
 public:
  // Refuses a service whose client is not installed.
  Trackers(const std::vector<std::string>& services, const Reporter& reporter);
  Trackers(const Trackers&) = delete;
  Trackers& operator=(const Trackers&) = delete;
  // Unless finish() has been called, the run has failed.
  ~Trackers();

  // Call it once the folder's metrics.jsonl is this run's. A run that `resumes` goes on in the same record.
  void start(const LogSettings& logging, const Path& output_dir, const Json& config, bool resumes);
  // Passes on what the processes have said, without waiting.
  void report();
  // `ending` is "finished", "stopped" or "failed". It waits a limited time for the last steps to be sent.
  void finish(const std::string& ending);

 private:
  struct Tracker {
    std::string service;
    std::unique_ptr<PythonChild> child;  // null once it has ended
  };

  void listen(Tracker& tracker, std::chrono::milliseconds patience);

  std::vector<Tracker> trackers_;
  const Reporter& reporter_;
  bool has_started_ = false;
};

}  // namespace shardwise
