// The three things that the library does with a run's settings. The commands and the public Trainer both call these.
// They print nothing, and a failure that all ranks know of is thrown as a SharedError.
#pragma once

#include "launch/config/settings.h"
#include "launch/inputs/run_request.h"
#include "runtime/communicator.h"

namespace shardwise {

// Every rank calls these.
Settings read_settings(const Configs& configs, Command command, Communicator& communicator);
// Trains to the end of the run, or to a request to stop, and writes final/.
TrainingResult train(const Settings& settings, const Caller& caller, const Observer& observer,
                     Communicator& communicator);
// Writes eval.json, and whatever the model's objective makes of the predictions.
EvaluationResult evaluate(const Settings& settings, const Caller& caller, const Observer& observer,
                          Communicator& communicator);

// It runs in one process, and plans for a host with `cores` cores.
PlanResult plan(const Settings& settings, const Caller& caller, const PlanOptions& options, int cores);

}  // namespace shardwise
