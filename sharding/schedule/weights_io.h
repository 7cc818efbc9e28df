// The plans that load and save a job's weights and optimizer state. They go a slice at a time, so no rank ever holds
// more than its share.
#pragma once

#include <functional>
#include <string_view>

#include "runtime/plan/plan.h"
#include "runtime/weights.h"
#include "sharding/job.h"

namespace shardwise {

// In both callbacks, `first` counts the state's values. A state has one value for each `block` weights.
using StateReader =
    std::function<void(std::string_view state, int64_t block, int parameter, int64_t first, std::span<float> values)>;
// Gets a run of one parameter's values, from `first` on, in the type in which the state is stored.
using StateSink = std::function<void(std::string_view state, int parameter, int64_t first, const Tensor& values)>;

struct StartingWeights {
  WeightSource values{};
  Nf4Source packed{};  // of all quantised parameters. Without it, their `values` are quantised as they are read
};

// Takes StartingWeights, and asks them for this rank's share only. That becomes the weights and the master weights; the
// other states start at zero.
Plan load_plan(const Job& job);

// Takes a StateReader, and loads the optimizer's states after load_plan.
Plan load_states_plan(const Job& job);

// Takes a StateSink. At any stage, each rank gets its own shard: bucket after bucket, within that state after state,
// and each from its first element on. It makes no collective call. With background saves, it calls no sink: its result
// is the snapshot, a copy of those shards on the host.
Plan save_state_plan(const Job& job);
// Passes a snapshot to the sink, in the order in which save_state_plan() would have.
void read_snapshot(const Job& job, std::byte* snapshot, const StateSink& sink);

// Takes a WeightSink. Rank 0's sink gets every master weight once. Frozen parameters are left out.
Plan save_plan(const Job& job);

}  // namespace shardwise
