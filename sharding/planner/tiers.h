// The planner's choice of how much of an offload stays on the device, and how much goes on to the disk. The memory of
// each tier only grows or only shrinks with either amount, so both are found by bisection, in steps of 1%.
#pragma once

#include <functional>
#include <optional>

#include "sharding/planner/planner.h"

namespace shardwise {

// Returns the first number from `first` up to `end` for which a condition holds, or else `end`. The condition must hold
// for all later numbers too.
template <class Number, class Holds>
Number first_where(Number first, Number end, const Holds& holds) {
  while (first < end) {
    const Number middle = (first + end) / 2;
    if (holds(middle)) {
      end = middle;
    } else {
      first = middle + 1;
    }
  }
  return end;
}

class TierSearch {
 public:
  using Measure = std::function<MemoryUse(const Strategy&)>;

  // `bound` is quick, and never too high. It guides the search, so that the exact measure is asked only a few times.
  TierSearch(const SearchSpace& free, const MemoryLimits& limits, Measure bound)
      : free_(free), limits_(limits), bound_(std::move(bound)) {}

  bool can_move(const Strategy& strategy) const { return moves_optimizer(strategy) || moves_parameters(strategy); }

  // Moves just enough from the host to the device, or to the disk, for the host to fit. None if no amount is enough.
  std::optional<Strategy> fit_host(const Strategy& strategy, Space to, const Measure& exact) const;

  // Brings as much back to the device as fits there, and fills the host's freed memory from the disk. None if nothing
  // more fits.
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
  // Returns the lower bound, raised by as much as it was too low for `strategy`.
  Measure estimate_from(const Strategy& strategy, const MemoryUse& its_memory) const;

  const SearchSpace& free_;
  const MemoryLimits& limits_;
  Measure bound_;
};

bool uses_disk(const Strategy& strategy);

}  // namespace shardwise
