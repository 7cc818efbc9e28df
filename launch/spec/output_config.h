// The keys that say what a run writes, and whether it resumes.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "launch/config/config.h"
#include "launch/output/monitors.h"
#include "sharding/job.h"

namespace shardwise {

struct SaveOptions {
  int64_t steps = 0;
  bool by_epoch = false;
  double minutes = 0;
  int64_t kept = 0;
  bool was_asked_for = false;           // by the config, and not only by the defaults
  std::optional<bool> in_background{};  // none for "auto"
};

struct ResumeOptions {
  bool allowed = true;
  std::optional<std::string> from{};  // a named checkpoint
  bool with_changes = false;
};

struct OutputOptions {
  Path folder{};
  int64_t logging_steps = 0;
  MonitorFolders monitors{};
  SaveOptions saving{};
  ResumeOptions resuming{};
  int64_t shard_bytes = 0;  // of the files in final/
};

// The steps between evaluations, saves or printed lines, or 0 if the key has no value. Below 1 it is a share of the
// run's `steps`.
int64_t read_interval(Config& config, const std::string& key, std::optional<int64_t> steps);
// Adds those for saves and printed lines.
void read_intervals(Config& config, std::optional<int64_t> steps, OutputOptions& output);

// The default output_dir is named after `first_config`.
OutputOptions read_output_options(Config& config, Mode mode, const Path& first_config);

}  // namespace shardwise
