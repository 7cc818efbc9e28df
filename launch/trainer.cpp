#include "launch/trainer.h"

#include "launch/commands/command_line.h"
#include "launch/run/calls.h"
#include "launch/run/public_errors.h"
#include "runtime/cpu/cores.h"

namespace shardwise {

Trainer::Trainer() = default;
Trainer::Trainer(const Bridge* bridge) : bridge_(bridge) {}

// MPI's orderly end would wait for ranks that are stuck in a collective.
Trainer::~Trainer() {
  if (is_broken_) communicator_->abort(1);
}

Communicator& Trainer::ranks() {
  if (is_broken_) throw Error("the ranks have lost each other in an earlier call.", false, /*on_all_ranks=*/false);
  if (!communicator_) communicator_ = with_public_errors(/*has_other_ranks=*/false, is_broken_, start_ranks);
  return *communicator_;
}

int Trainer::rank() { return ranks().rank(); }

TrainingResult Trainer::train(const Configs& configs, const Workload* workload, const Observer& observer) {
  Communicator& all = ranks();
  return with_public_errors(all.ranks() > 1, is_broken_, [&] {
    return shardwise::train(read_settings(configs, Command::train, all), {workload, bridge_}, observer, all);
  });
}

EvaluationResult Trainer::evaluate(const Configs& configs, const Workload* workload, const Observer& observer) {
  Communicator& all = ranks();
  return with_public_errors(all.ranks() > 1, is_broken_, [&] {
    return shardwise::evaluate(read_settings(configs, Command::eval, all), {workload, bridge_}, observer, all);
  });
}

PlanResult Trainer::plan(const Configs& configs, const Workload* workload, const PlanOptions& options,
                         const Bridge* bridge) {
  bool is_broken = false;
  return with_public_errors(/*has_other_ranks=*/false, is_broken, [&] {
    const std::unique_ptr<Communicator> alone = make_single_rank_communicator();
    return shardwise::plan(read_settings(configs, Command::plan, *alone), {workload, bridge}, options,
                           share_cores(*alone).host_cores);
  });
}

int Trainer::run(const Workload& workload, const std::vector<std::string>& arguments) {
  const SignalKeeper signals;
  return run_command_line(arguments, {&workload}, communicator_);
}

}  // namespace shardwise
