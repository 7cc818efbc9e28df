#include "launch/run/best_checkpoint.h"

#include "launch/output/named_losses.h"

namespace shardwise {

BestCheckpoint::BestCheckpoint(const RunSpec& spec, const std::vector<Json>& evaluations, Communicator& communicator)
    : options_(spec.training.best) {
  if (!options_) return;
  const std::string name = options_->set ? loss_name(spec.stated.data.eval_names.at(*options_->set)) : "eval_loss";
  for (const Json& line : parse_own_json(broadcast_text(communicator, json_text(evaluations)))) {
    if (line.value(name, Json()).is_number()) consider(line.at("step"), line[name].get<double>());
  }
}

bool BestCheckpoint::consider(int64_t step, const Outcome& evaluation) {
  return options_ && consider(step, options_->loss_in(evaluation));
}

// The weights before the first step have no checkpoint.
bool BestCheckpoint::consider(int64_t step, double loss) {
  const bool is_best = step > 0 && loss < loss_;
  if (!is_best) return false;
  loss_ = loss;
  step_ = step;
  return true;
}

}  // namespace shardwise
