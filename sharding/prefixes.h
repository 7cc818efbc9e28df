// Finds the starts that rows have in common, so that a causal model computes them once.
#pragma once

#include <vector>

#include "runtime/plan/step_arguments.h"
#include "runtime/row_lengths.h"

namespace shardwise {

// Makes a micro-batch a prefix tree, unless that saves too little to pay for its copies. It reads the samples.
void share_prefixes(Rows& rows, const Samples& samples, const Model& model);

// Fills the tensors of batch.prefixes on the host, once the batch has its inputs and positions.
void fill_prefix_tree(const MicroBatch& batch, const Rows& rows);

// Sets shared_within and shared_between from the first few steps of `step` samples.
RowLengths with_shared_starts(RowLengths lengths, const Samples& samples, int64_t step, const Model& model);

}  // namespace shardwise
