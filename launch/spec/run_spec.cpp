#include "launch/spec/run_spec.h"

namespace shardwise {

SettledJob job_with(const StatedRun& stated, const Strategy& strategy, std::string explanation) {
  const Model& model = stated.model.tuned;
  const Platform& platform = stated.platform;
  const JobContext context{stated.optimizer, platform.rank, platform.ranks, platform.workspace_bytes(model, strategy),
                           platform.hosts};
  return {stated, std::make_unique<Job>(model, strategy, context), std::move(explanation)};
}

std::optional<double> RunSpec::predicted_step() const {
  if (!stated.platform.figures_are_stated && !stated.search_space) return std::nullopt;
  return predict_step(job, stated.platform.deployment(job.strategy));
}

RunSpec make_run_spec(const SettledJob& settled, const TrainingState& start) {
  const StatedRun& stated = settled.stated;
  const Job& job = *settled.job;
  const TrainingSpec training =
      read_training(stated.settings, stated.data, job.strategy.precision.type, job.batch_size(), start);
  return {stated, job, settled.explanation, start, training, resolve_config(stated, job.strategy, training)};
}

}  // namespace shardwise
