// What a start inherits from the run that it will resume. It is found before the model and the data are opened, since
// it decides some of their defaults.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "launch/config/settings.h"
#include "launch/run/run_notes.h"

namespace shardwise {

constexpr const char* resolved_config_name = "resolved_config.json";

struct EarlierRun {
  bool exists = false;  // as a checkpoint, or as a finished run
  RunNotes notes{};
  std::string chat_template{};  // the source of the template in that checkpoint
  // The resolved config of the latest run in output_dir, even if that run saved nothing. Empty if it is missing or
  // damaged.
  Json resolved_config = Json::object();
};

// It verifies no file of state. Whether the run may resume is decided later.
EarlierRun find_earlier_run(const Settings& settings);

Path checkpoint_path(const Path& output_dir, int64_t step);
// Returns N for the name "checkpoint-N" + `suffix`.
std::optional<int64_t> checkpoint_step_in(const std::string& name, std::string_view suffix = "");
// In rising order.
std::vector<int64_t> checkpoint_steps(const Path& output_dir);
// A JSON file that a run has written into its output_dir. Empty if it is missing or damaged.
Json read_run_file(const Path& path);

}  // namespace shardwise
