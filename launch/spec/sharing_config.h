// share_prefixes: whether a run computes the common starts of its rows once, and what that saves.
#pragma once

#include <string>

#include "launch/inputs/data_config.h"
#include "launch/inputs/open_model.h"
#include "sharding/job.h"

namespace shardwise {

// Whether the data may yet switch it on. It refuses a `true` that the model cannot follow.
bool may_share_prefixes(const Settings& settings, const OpenModel& model, Mode mode);

// For a run that may share. `has_free_batch` says that the planner will choose the micro-batch.
Strategy with_sharing(Strategy strategy, const Settings& settings, const Data& data, const Model& model, int ranks,
                      bool has_free_batch);

// The share of the first steps' tokens that sharing saves.
double saved_share(const Job& job, const Settings& settings, const Data& data);

}  // namespace shardwise
