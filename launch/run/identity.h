// A run's identity: the settings that decide what it computes, as against how. They must not differ between two starts
// of one run, or between its ranks. The table of keys says which they are.
#pragma once

#include <string>
#include <vector>

#include "launch/spec/run_spec.h"

namespace shardwise {

// A flat object, by dotted key. Data and starting weights stand in it as digests, so their files may move.
using RunIdentity = Json;

constexpr const char* identity_in_summary = "identity";  // its key in summary.json

RunIdentity identity_of(const RunSpec& spec);

// Returns a line for each key in which a run differs from a stored identity. A schedule that ends with the run may
// follow a new length. A key that is not stored, because an older release wrote the identity, counts as its default.
std::vector<std::string> changes_since(const RunIdentity& stored, const RunSpec& spec);

// Whether the earlier start in output_dir had the same maths, files and length. It is for when there is no checkpoint.
bool repeats_earlier_start(const RunSpec& spec);

// Every rank calls it. It refuses ranks whose settings, data or starting weights differ.
void check_same_on_all_ranks(const StatedRun& stated, Communicator& communicator);

}  // namespace shardwise
