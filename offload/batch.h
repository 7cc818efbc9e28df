// The batch stays on the host. These ops bring one micro-batch at a time to the device, and its predictions back.
#pragma once

#include <cstdint>

#include "runtime/model.h"
#include "runtime/plan.h"
#include "runtime/step_arguments.h"

namespace shardwise {

// Reads micro-batch `index` of the StepArguments, of at most `most_tokens`, and copies it to a new device buffer.
Region bring_micro_batch(Plan& plan, const Model& model, int64_t index, int64_t most_tokens);

// Hands each sample's part of `predictions`, which are `width` floats a token, to the StepArguments' sink.
void deliver_predictions(Plan& plan, int64_t index, const Region& predictions, int64_t width);

// The tensors in a micro-batch's buffer.
MicroBatch view_micro_batch(const Model& model, const Rows& rows, const Tensor& buffer);

}  // namespace shardwise
