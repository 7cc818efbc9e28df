#include "launch/spec/output_config.h"

#include <algorithm>
#include <cmath>

namespace shardwise {

int64_t read_interval(Config& config, const std::string& key, std::optional<int64_t> steps) {
  const Json value = default_of(key).is_null() ? config.find<Json>(key).value_or(0) : config.get<Json>(key);
  if (value.is_number_integer()) return value;
  return static_cast<int64_t>(
      std::ceil(value.get<double>() * static_cast<double>(std::max<int64_t>(1, steps.value_or(1)))));
}

void read_intervals(Config& config, std::optional<int64_t> steps, OutputOptions& output) {
  const std::string strategy = config.find<std::string>("save_strategy").value_or("steps");
  SaveOptions& saving = output.saving;
  output.logging_steps = read_interval(config, "logging_steps", steps);
  saving.steps = strategy == "steps" ? read_interval(config, "save_steps", steps) : 0;
  saving.by_epoch = strategy == "epoch";
  saving.was_asked_for = saving.minutes > 0 || (saving.steps > 0 && config.peek<Json>("save_steps")) ||
                         saving.by_epoch || strategy == "best" || config.peek<bool>("load_best_model_at_end") == true;
}

OutputOptions read_output_options(Config& config, Mode mode, const Path& first_config) {
  const Json resume = config.get<Json>("resume_from_checkpoint");
  const Path folder = config.get("output_dir", ("runs" / first_config.stem()).string());
  return {.folder = folder,
          .monitors = mode == Mode::train ? read_monitor_folders(config, folder) : MonitorFolders{},
          .saving = {.minutes = config.find<double>("save_minutes").value_or(0),
                     .kept = config.get<int64_t>("save_total_limit"),
                     .in_background = config.find<bool>("save_in_background")},
          .resuming = {.allowed = resume != false,
                       .from = resume.is_string() ? std::optional(resume.get<std::string>()) : std::nullopt,
                       .with_changes = config.get<bool>("resume_with_changes")},
          .shard_bytes = config.get<int64_t>("max_shard_size")};
}

}  // namespace shardwise
