// The settings that decide what a run computes, as against how: what must not differ between two starts of one run,
// or between its ranks.
#pragma once

#include <string>
#include <vector>

#include "launch/spec/run_spec.h"
#include "models/hf/folder.h"

namespace shardwise {

// By dotted key. Data and starting weights stand as digests of their content, so their files may move.
Json identity_of(const RunSpec& spec, const StoredWeights* weights);

// A line for each key that differs. A schedule that ends with the run may follow a new length. A key that `stored`
// lacks, as it does if an older release wrote it, counts as its default in `settings`.
std::vector<std::string> changes_between(const Json& stored, const Json& now, const Config& config);

// For an earlier resolved config, where no checkpoint says more: the same maths, the same files and the same length.
bool is_same_run(const Json& before, const Config& config);

// Refuses ranks whose settings, data or starting weights differ.
void check_same_on_all_ranks(const RunSpec& spec, const Json& identity, Communicator& communicator);

}  // namespace shardwise
