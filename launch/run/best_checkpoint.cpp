#include "launch/run/best_checkpoint.h"

#include <cmath>

#include "launch/output/metrics.h"
#include "launch/run/identity.h"

namespace shardwise {
namespace {

std::string metric_name(const RunSpec& spec) {
  const std::optional<size_t> set = spec.training.best.value_or(BestOptions{}).set;
  return set ? loss_name(spec.data.eval_names.at(*set)) : "eval_loss";
}

}  // namespace

std::string best_measure(const RunSpec& spec) {
  return spec.training.best ? fmt::format("{} on {}", metric_name(spec), evaluation_digest(spec)) : "";
}

BestCheckpoint::BestCheckpoint(const RunSpec& spec, const std::optional<BestRecord>& record)
    : options_(spec.training.best), record_(record.value_or(BestRecord{.measure = best_measure(spec)})) {}

void BestCheckpoint::recall(const RunSpec& spec, const std::vector<Json>& evaluations, Communicator& communicator) {
  if (!options_) return;
  const std::string name = metric_name(spec);
  for (const Json& line : parse_own_json(broadcast_text(communicator, json_text(evaluations)))) {
    if (line.value(name, Json()).is_number()) consider(line.at("step"), line[name].get<double>());
  }
}

bool BestCheckpoint::consider(int64_t step, const Outcome& evaluation) {
  return options_ && consider(step, options_->loss_in(evaluation));
}

// The weights before the first step have no checkpoint.
bool BestCheckpoint::consider(int64_t step, double loss) {
  record_.evaluated = step;
  const bool is_best = step > 0 && std::isfinite(loss) && (record_.step == 0 || loss < record_.loss);
  if (is_best) record_ = {.measure = record_.measure, .step = step, .loss = loss, .evaluated = step};
  return is_best;
}

}  // namespace shardwise
