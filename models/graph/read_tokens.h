// The last block owes the head only the rows that it reads. So the layers after the block's last attention run on a
// dense list of those tokens, and the others give only their keys and values.
#pragma once

#include "models/graph/node.h"

namespace shardwise {

// Consecutive steps that take each token on its own.
struct TokenWiseSteps {
  size_t begin, end;
  std::set<int> own_values;  // that their layers make going forward, and that no other step touches
  Value result;              // of the pass
  int first_gradient;        // Values from this one on are those of a backward pass.
};

// Makes those steps run on MicroBatch::read. Each value that enters or leaves them gets a copy, whose shape is added to
// `shapes`. A value that leaves has zeros for the other tokens.
void keep_to_read_tokens(std::vector<Step>& steps, const TokenWiseSteps& range, std::vector<ValueShape>& shapes);

}  // namespace shardwise
