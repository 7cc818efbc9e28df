#include "launch/run/best_checkpoint.h"

#include <cmath>

#include "launch/output/metrics.h"
#include "launch/run/identity.h"

namespace shardwise {

std::string best_measure(const RunSpec& spec) {
  const std::optional<BestOptions>& best = spec.training.best;
  if (!best) return "";
  return fmt::format("{}{} on {}", best->greater_is_better ? "highest " : "", best->metric, evaluation_digest(spec));
}

BestCheckpoint::BestCheckpoint(const RunSpec& spec, const std::optional<BestRecord>& record)
    : spec_(spec), options_(spec.training.best), record_(record.value_or(BestRecord{.measure = best_measure(spec)})) {}

void BestCheckpoint::recall(const std::vector<Json>& evaluations, Communicator& communicator) {
  if (!options_) return;
  const std::string& name = options_->metric;
  for (const Json& line : parse_own_json(broadcast_text(communicator, json_text(evaluations)))) {
    if (line.value(name, Json()).is_number()) consider(line.at("step"), line[name].get<double>());
  }
}

bool BestCheckpoint::consider(int64_t step, const Outcome& evaluation) {
  if (!options_) return false;
  const Metrics metrics = evaluation_metrics(spec_.job->model, evaluation, spec_.data.eval_names);
  return consider(step, std::ranges::find(metrics, options_->metric, &Metrics::value_type::first)->second);
}

// The weights before the first step have no checkpoint.
bool BestCheckpoint::consider(int64_t step, double value) {
  record_.evaluated = step;
  const bool is_better =
      options_.value_or(BestOptions{}).greater_is_better ? value > record_.loss : value < record_.loss;
  const bool is_best = step > 0 && std::isfinite(value) && (record_.step == 0 || is_better);
  if (is_best) record_ = {.measure = record_.measure, .step = step, .loss = value, .evaluated = step};
  return is_best;
}

}  // namespace shardwise
