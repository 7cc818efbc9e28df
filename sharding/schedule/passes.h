// The op that takes one micro-batch through one unit, and the activations that it leaves behind.
#pragma once

#include <cstdint>
#include <vector>

#include "sharding/schedule/plan_builder.h"

namespace shardwise {

// A wave's passes through one unit, in one direction.
struct Visit {
  int unit = 0;
  Phase phase = Phase::forward;
  Recompute level = Recompute::none;
  int64_t saved_bytes = 0;
  int64_t scratch_bytes = 0;
  int64_t outside_saved_bytes = 0;  // as Storage has them
  int64_t outside_scratch_bytes = 0;
  Cost cost{};  // of one pass that overwrites the gradients. A pass that adds to them costs more.
};

Visit plan_visit(const Job& job, int unit, Phase phase);

// The buffers that one micro-batch holds between passes.
struct MicroBatchBuffers {
  Counter micro_batch{};
  Region inputs{};
  std::vector<Region> unit_inputs{};  // by unit; on the host while offloaded
  std::vector<Region> saved{};        // by unit
  std::vector<Region> outside{};      // by unit: what it has saved in memory of its own
  Region gradient{};                  // of the next unit's output, on the way back
  Region predictions{};               // of the last unit, in an evaluation
  Region shared{};                    // Pass::shared
};

// A unit's unsharded buckets, in the order of the unit's layout. Either list may be empty, and a frozen bucket's
// gradient is absent.
struct UnitMemory {
  std::vector<Region> weights{};
  std::vector<Region> gradients{};
  std::vector<bool> unwritten{};  // as Pass::unwritten
};

// `terms` has an ExactSum for each entry of Model::terms.
void write_pass(PlanBuilder& builder, const Visit& visit, const UnitMemory& memory, const Region& terms,
                MicroBatchBuffers& buffers);

}  // namespace shardwise
