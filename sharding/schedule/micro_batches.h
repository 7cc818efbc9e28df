// The batch stays on the host. These ops bring one micro-batch at a time to the device, and its predictions back.
#pragma once

#include <cstdint>

#include "runtime/model.h"
#include "runtime/plan/plan.h"
#include "runtime/plan/step_arguments.h"

namespace shardwise {

// The most bytes that a micro-batch of `most_tokens` tokens takes.
int64_t micro_batch_bytes(const Model& model, int64_t most_tokens, bool shares_prefixes);

// Reads micro-batch `index` of the StepArguments into `staging`, a persistent buffer of micro_batch_bytes() on the
// host, and copies it to a new device buffer.
Region bring_micro_batch(Plan& plan, const Model& model, const Region& staging, Counter index);

// Leaves the next step's first micro-batch in `staging`, so that the step can start without waiting for a disk.
void read_ahead(Plan& plan, const Model& model, const Region& staging);

// Hands each sample's part of `predictions`, which are `width` floats a token, to the StepArguments' sink.
void deliver_predictions(Plan& plan, int64_t index, const Region& predictions, int64_t width);

// The tensors in a micro-batch's buffer.
MicroBatch view_micro_batch(const Model& model, const Rows& rows, const Tensor& buffer);

}  // namespace shardwise
