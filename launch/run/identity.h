// A run's identity: the settings that decide what it computes, as against how. They must not differ between two starts
// of one run, or between its ranks. The table of keys says which they are.
#pragma once

#include <string>
#include <vector>

#include "launch/spec/run_spec.h"

namespace shardwise {

// A flat object, by dotted key. Data and starting weights stand in it as digests, so their files may move.
using RunIdentity = Json;

RunIdentity identity_of(const RunSpec& spec);

// Returns a line for each key in which a run differs from an earlier one. Its length may, and a schedule that ends with
// the run may follow that. A key that the earlier one has not noted counts as its default.
std::vector<std::string> changes_since(const RunNotes& earlier, const RunSpec& spec);
bool has_same_length(const RunNotes& earlier, const RunSpec& spec);

// Stands for the samples that a run evaluates on. Empty if it has none.
std::string evaluation_digest(const RunSpec& spec);

// Every rank calls it. It refuses ranks whose settings, data or starting weights differ.
void check_same_on_all_ranks(const RunSpec& spec, Communicator& communicator);

}  // namespace shardwise
