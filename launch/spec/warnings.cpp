#include "launch/spec/warnings.h"

#include <fmt/format.h>

#include "runtime/io/text.h"

namespace shardwise {

std::vector<std::string> warnings_about(const RunSpec& spec) {
  const std::set<std::string>& of_data = spec.data.notes.warnings;
  std::vector<std::string> warnings(of_data.begin(), of_data.end());
  const OpenModel& model = spec.model;
  warnings.insert(warnings.end(), model.warnings.begin(), model.warnings.end());
  if (spec.job->mode() != Mode::train) return warnings;

  const Settings& settings = spec.settings;
  const LearningRateSchedule& schedule = spec.training.settings.schedule;
  if (const std::optional<int64_t> steps = spec.training.steps; steps && schedule.warmup_steps > *steps) {
    warnings.push_back(fmt::format(
        "the warm-up takes {} steps, but the run has only {}, so the learning rate never reaches its peak. "
        "Lower {}.",
        format_count(schedule.warmup_steps), format_count(*steps),
        settings.trainer_schedule.warmup_steps.is_stated() ? "warmup_steps" : "scheduler.params.warmup_num_steps"));
  }
  if (spec.platform.hardware.gpu && spec.job->strategy.precision.type == DType::fp32 &&
      !spec.job->strategy.precision.tf32) {
    warnings.push_back(fmt::format(
        "fp32 leaves the GPU's tensor cores idle, and is several times slower for it. Set {}.enabled to true.",
        spec.platform.hardware.bf16_matmul ? "bf16" : "fp16"));
  }
  return warnings;
}

}  // namespace shardwise
