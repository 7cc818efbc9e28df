// The planner's choice of how much of an offload stays on the device, and how much goes on to the disk. Memory moves
// one way with each of the two, so both are found by bisection, in steps of 1%.
#pragma once

#include <functional>
#include <optional>

#include "sharding/planner/planner.h"

namespace shardwise {

class TierSearch {
 public:
  using Measure = std::function<MemoryUse(const Strategy&)>;

  // `bound` is quick, and never too high. It guides the search, so that the exact measure is asked only a few times.
  TierSearch(const SearchSpace& free, const MemoryLimits& limits, Measure bound)
      : free_(free), limits_(limits), bound_(std::move(bound)) {}

  bool can_move(const Strategy& strategy) const { return moves_optimizer(strategy) || moves_parameters(strategy); }

  // Moves the least from the host to the device, or to the disk, that lets the host fit. None if no amount does.
  std::optional<Strategy> relieve_host(const Strategy& strategy, Space to, const Measure& exact) const;

  // Brings as much back to the device as fits there, and so also from the disk to the host. None if nothing more does.
  std::optional<Strategy> fill_device(const Strategy& strategy, const Measure& exact) const;

 private:
  bool moves_optimizer(const Strategy& s) const {
    return free_.shares && free_.offload_optimizer && s.offload.optimizer;
  }
  bool moves_parameters(const Strategy& s) const {
    return free_.shares && free_.offload_parameters && s.offload.parameters;
  }
  bool host_fits(const MemoryUse& memory) const;
  Strategy arranged(Strategy strategy, int kept, int spilled) const;
  // The bound, corrected by what it was short at another strategy.
  Measure estimate_from(const Strategy& strategy, const MemoryUse& its_memory) const;

  const SearchSpace& free_;
  const MemoryLimits& limits_;
  Measure bound_;
};

// Whether its shares put anything there.
bool uses_disk(const Strategy& strategy);

}  // namespace shardwise
