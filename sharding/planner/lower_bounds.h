// The least time and memory that a strategy can take. They cost far less to find than its plan.
#pragma once

#include <array>
#include <map>
#include <tuple>
#include <utility>
#include <vector>

#include "sharding/planner/planner.h"

namespace shardwise {

constexpr int recompute_levels = static_cast<int>(Recompute::block) + 1;

// All of a strategy that decides what a rank stores.
using StorageKey = std::tuple<int, int, bool, bool, OffloadShares, OffloadShares>;

inline StorageKey storage_key(const Strategy& s) {
  return {s.stage,
          s.shard_ranks,
          s.offload.optimizer,
          s.offload.parameters,
          s.offload.optimizer_shares,
          s.offload.parameter_shares};
}

// What a micro-batch size costs in each unit, at each level.
struct UnitCosts {
  std::array<int64_t, recompute_levels> saved_bytes{};
  std::array<double, recompute_levels> seconds{};
  int64_t input_bytes = 0;
  int64_t scratch_bytes = INT64_MAX;  // the least of any level
};

// What a rank holds whatever its batch is.
struct StateBytes {
  MemoryUse persistent{};       // with the gradients that are offloaded
  int64_t owned_gradients = 0;  // these two are of the buckets whose optimizer is on the device
  int64_t unsharded_gradients = 0;
};

class LowerBounds {
 public:
  // For the problem's job on `ranks`.
  LowerBounds(const PlanningProblem& problem, int ranks);

  Job job_with(const Strategy& strategy) const;

  // Must come before the bounds of any strategy with this one's sizes of micro-batch and tile.
  void add_costs(Strategy strategy);
  // Its passes alone.
  double least_seconds(const Strategy& strategy) const;
  // The persistent state, and what is alive when a wave turns from forward to backward.
  MemoryUse least_memory(const Strategy& strategy) const;

  const Hosts& hosts() const { return hosts_; }

 private:
  bool trains() const { return job_.mode() == Mode::train; }
  const std::vector<UnitCosts>& costs_of(const Strategy& s) const;
  const StateBytes& state_bytes(const Strategy& s) const;
  // visit(a unit's costs, its level, whether its input may wait on the host)
  template <class Visit>
  void for_units(const Strategy& strategy, const Visit& visit) const;

  const PlanningProblem& problem_;
  const Job& job_;
  int ranks_;
  Hosts hosts_;
  Layout layout_;
  mutable std::map<StorageKey, StateBytes> state_bytes_;
  std::map<std::pair<int64_t, int64_t>, std::vector<UnitCosts>> costs_;  // by the sizes of micro-batch and tile
};

}  // namespace shardwise
