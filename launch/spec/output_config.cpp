#include "launch/spec/output_config.h"

#include <algorithm>
#include <cmath>

#include "launch/output/trackers.h"

namespace shardwise {

int64_t interval_of(const Setting<Json>& interval, std::optional<int64_t> steps) {
  const Json value = interval.value_or(0);
  if (value.is_number_integer()) return value;
  return static_cast<int64_t>(
      std::ceil(value.get<double>() * static_cast<double>(std::max<int64_t>(1, steps.value_or(1)))));
}

OutputOptions read_output_options(const Settings& settings, Mode mode, std::optional<int64_t> steps) {
  const SaveSettings& stated = settings.saving;
  const std::string strategy = stated.strategy.value_or("steps");
  SaveOptions saving{.steps = interval_of(stated.steps, steps),
                     .by_epoch = strategy == "epoch",
                     .minutes = stated.minutes.value_or(0),
                     .kept = *stated.total_limit > 0 ? *stated.total_limit : INT32_MAX,
                     .in_background = stated.in_background.find()};
  saving.is_on = saving.steps > 0 || saving.by_epoch || saving.minutes > 0 || strategy == "best" ||
                 *settings.evaluation.load_best_model_at_end;
  const Json& resume = *stated.resume_from_checkpoint;
  const Path folder = *settings.output_dir;
  return {.folder = folder,
          .logging_steps = interval_of(settings.logging.steps, steps),
          .monitors = mode == Mode::train ? read_monitor_folders(settings.logging, folder) : MonitorFolders{},
          .trackers = mode == Mode::train ? read_trackers(settings.logging) : std::vector<std::string>{},
          .saving = saving,
          .resuming = {.allowed = resume != false,
                       .from = resume.is_string() ? std::optional(resume.get<std::string>()) : std::nullopt,
                       .with_changes = *stated.resume_with_changes},
          .shard_bytes = *stated.max_shard_size};
}

}  // namespace shardwise
