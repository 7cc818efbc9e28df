// Which samples of a step go into which micro-batch. That changes a step's result only by rounding, since its loss is
// the mean over all of its targets, and dropout follows from a sample's place in the run.
#pragma once

#include <cstdint>
#include <vector>

#include "runtime/plan/step_arguments.h"
#include "sharding/strategy.h"

namespace shardwise {

// The strategy with micro-batches of `budget` tokens, which must hold its longest row, for a step of `samples`.
Strategy packed(Strategy strategy, int64_t budget, int64_t samples, int ranks);

// The counts of micro-batches on a rank that have a training plan, in rising order. The last is the accumulation. With
// packing most steps need far fewer, and each wave costs its collectives even if it is empty.
std::vector<int64_t> planned_accumulations(const Strategy& strategy);

// A step with rows of the usual lengths, as a strategy whose micro-batches are all full. It is only for predicting
// time.
Strategy usual_step(Strategy strategy, int ranks);

// Both return micro-batches, of which number j is for rank j mod ranks.

// For the samples from `first` up to `end`. With packing, the ranks get about equally many tokens in each round. With
// shared prefixes too, samples that start alike stay together, for which it reads them as the model's `inputs`.
std::vector<Rows> deal_step(const Samples& samples, int64_t first, int64_t end, const Strategy& strategy, int ranks,
                            const std::vector<Input>& inputs = {});
// Takes samples in their order, until it has filled `most` micro-batches or has reached `end`.
std::vector<Rows> deal_in_order(const Samples& samples, int64_t first, int64_t end, const Strategy& strategy,
                                int64_t most);

}  // namespace shardwise
