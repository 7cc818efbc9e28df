// The keys that say what a run writes, and whether it resumes.
#pragma once

#include <cstdint>
#include <optional>
#include <string>

#include "launch/config/settings.h"
#include "launch/output/monitors.h"
#include "sharding/job.h"

namespace shardwise {

struct SaveOptions {
  int64_t steps = 0;
  bool by_epoch = false;
  double minutes = 0;
  int64_t kept = 0;                     // INT32_MAX for all
  bool is_on = false;                   // the run saves by step, time or evaluation, and not only on a signal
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
  std::vector<std::string> trackers{};
  SaveOptions saving{};
  ResumeOptions resuming{};
  int64_t shard_bytes = 0;        // of the files in final/
  DType save_type = DType::fp32;  // of the weights in final/
  bool states_save_type = false;
};

// The steps between evaluations, saves or printed lines, or 0 if the key has no value. Below 1 it is a share of the
// run's `steps`.
int64_t interval_of(const Setting<Json>& interval, std::optional<int64_t> steps);

// `steps` is the run's length, for intervals that are given as a share of it.
OutputOptions read_output_options(const Settings& settings, Mode mode, std::optional<int64_t> steps);

}  // namespace shardwise
