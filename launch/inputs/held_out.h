// Chooses a run's evaluation samples, and keeps them apart from those that it trains on.
#pragma once

#include <vector>

#include "data/joined_set.h"
#include "data/notes.h"
#include "launch/config/settings.h"

namespace shardwise {

// Refuses a file that is in both sets, unless data.eval_overlap says what to do about it.
void check_no_shared_file(const DataSettings& data, const std::vector<Path>& trained,
                          const std::vector<Path>& evaluated);

// Holds out data.eval_fraction of each training set, and caps each evaluation set. A held-out row with a copy among the
// training rows is not evaluated. For rows of data.eval that the training has too, data.eval_overlap decides.
void choose_evaluation(const Settings& settings, Datasets& train, Datasets& eval, DataNotes& notes);

}  // namespace shardwise
