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

// The parts of a strategy that decide what a rank stores.
using StorageKey = std::tuple<int, int, Offload>;

inline StorageKey storage_key(const Strategy& s) {
  Offload of_state = s.offload;
  of_state.activations = false;
  return {s.stage, s.shard_ranks, of_state};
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
  MemoryUse persistent{};  // with the gradients that are offloaded
  // For the buckets whose optimizer is on the device: this rank's shards of their gradients, and the whole gradients.
  int64_t owned_gradients = 0;
  int64_t unsharded_gradients = 0;
};

class LowerBounds {
 public:
  // For the problem's job on `ranks`.
  LowerBounds(const PlanningProblem& problem, int ranks);

  Job job_with(const Strategy& strategy) const;

  // The time of the strategy's passes, as if nothing else took any.
  double least_seconds(const Strategy& strategy) const;
  // The persistent state, and what is alive when a wave turns from forward to backward.
  MemoryUse least_memory(const Strategy& strategy) const;

  const Hosts& hosts() const { return hosts_; }

 private:
  bool trains() const { return job_.mode() == Mode::train; }
  std::vector<UnitCosts> compute_costs(Strategy strategy) const;
  const std::vector<UnitCosts>& costs_of(const Strategy& s) const;
  const StateBytes& state_bytes(const Strategy& s) const;
  // Calls visit(a unit's costs, its recompute level, whether its input is offloaded) for each unit.
  template <class Visit>
  void for_units(const Strategy& strategy, const Visit& visit) const;

  const PlanningProblem& problem_;
  const Job& job_;
  int ranks_;
  Hosts hosts_;
  Layout layout_;
  mutable std::map<StorageKey, StateBytes> state_bytes_;
  // By the sizes of a micro-batch and of a tile.
  mutable std::map<std::pair<int64_t, int64_t>, std::vector<UnitCosts>> costs_;
};

}  // namespace shardwise
