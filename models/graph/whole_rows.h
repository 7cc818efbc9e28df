// With shared prefixes, a unit's values have a row for each distinct token. A step that mixes the tokens of a row needs
// the rows whole, so it gets expanded copies of its values.
#pragma once

#include "models/graph/node.h"

namespace shardwise {

// Returns the step with the copies around it, and adds their shapes to `shapes`. Values from `first_gradient` on are
// those of a backward pass.
Step on_whole_rows(Step step, std::vector<ValueShape>& shapes, int first_gradient);

// A prefix tree as the steps see it that take each token on its own.
MicroBatch distinct_tokens_of(const MicroBatch& batch);

}  // namespace shardwise
