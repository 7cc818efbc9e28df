// The settings that decide what a run computes, as against how: what must not differ between two starts of one run,
// or between its ranks.
#pragma once

#include <string>
#include <vector>

#include "launch/spec/run_spec.h"
#include "models/hf/folder.h"

namespace shardwise {

// By dotted key. Data and starting weights stand as digests of their content, so their files may move.
Json recipe_of(const Setup& setup, const StoredWeights* weights);

// A line for each key that differs. A schedule that ends with the run may follow a new length. A key that `stored`
// lacks, as it does if an older release wrote it, counts as its default in `settings`.
std::vector<std::string> changes_between(const Json& stored, const Json& now, const Settings& settings);

// For an earlier resolved config, where no checkpoint says more: the same maths, the same files and the same length.
bool is_same_run(const Json& before, const Settings& settings);

// Refuses ranks whose settings, data or starting weights differ.
void check_same_on_all_ranks(const Setup& setup, const Json& recipe, Communicator& communicator);

}  // namespace shardwise
