#include "launch/spec/output_config.h"

namespace shardwise {

OutputOptions read_output_options(Config& config, Mode mode, const Path& first_config) {
  const double minutes = config.find<double>("save_minutes").value_or(0);
  const Json resume = config.get<Json>("resume_from_checkpoint");
  return {.folder = config.get("output_dir", ("runs" / first_config.stem()).string()),
          .logging_steps = config.get<int64_t>("logging_steps"),
          .monitors = mode == Mode::train ? read_monitor_folders(config) : MonitorFolders{},
          .saving = {.steps = config.get<int64_t>("save_steps"),
                     .minutes = minutes,
                     .kept = config.get<int64_t>("save_total_limit"),
                     .was_asked_for = minutes > 0 || config.peek<int64_t>("save_steps") > 0,
                     .in_background = config.find<bool>("save_in_background")},
          .resuming = {.allowed = resume != false,
                       .from = resume.is_string() ? std::optional(resume.get<std::string>()) : std::nullopt,
                       .with_changes = config.get<bool>("resume_with_changes")},
          .shard_bytes = config.get<int64_t>("max_shard_size")};
}

}  // namespace shardwise
