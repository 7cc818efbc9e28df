// With shared prefixes, a unit's values have a row for each distinct token. A step that mixes the tokens of a row needs
// the rows whole, so it gets expanded copies of its values.
#pragma once

#include "models/graph/node.h"

namespace shardwise {

// A dense value with one row for each token. A look-up only moves bits, so whole numbers can pass as fp32.
inline Tensor one_row_each(Tensor dense, int64_t tokens) {
  if (dense.type == DType::int32) dense.type = DType::fp32;
  return dense.reshaped(tokens, dense.elements() / tokens);
}

// Returns the step with the copies around it, and adds their shapes to `shapes`. Values from `first_gradient` on are
// those of a backward pass.
Step on_whole_rows(Step step, std::vector<ValueShape>& shapes, int first_gradient);

// A prefix tree as the steps see it that take each token on its own.
MicroBatch distinct_tokens_of(const MicroBatch& batch);

}  // namespace shardwise
