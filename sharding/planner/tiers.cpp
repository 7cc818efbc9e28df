#include "sharding/planner/tiers.h"

#include <algorithm>

namespace shardwise {
namespace {

constexpr int whole_share = 100;
constexpr int most_spilled = 2 * whole_share;  // all of the optimizer, and then all of the parameters

}  // namespace

bool uses_disk(const Strategy& strategy) {
  return (strategy.offload.optimizer && strategy.offload.optimizer_shares.on_disk > 0) ||
         (strategy.offload.parameters && strategy.offload.parameter_shares.on_disk > 0);
}

bool TierSearch::host_fits(const MemoryUse& memory) const {
  return MemoryLimits{.host = limits_.host, .both = limits_.both}.excess(memory) == 0;
}

// Keeps `kept` percent of each offload on the device, and puts `spilled` percent on the disk. The optimizer's state
// goes to the disk first, since a step reads it once, but reads the parameters twice in every wave.
Strategy TierSearch::arranged(Strategy strategy, int kept, int spilled) const {
  const auto shares = [&] {
    const int on_disk = std::clamp(spilled, 0, whole_share - kept);
    spilled -= whole_share;
    return OffloadShares{(whole_share - kept) / double{whole_share}, on_disk / double{whole_share}};
  };
  if (moves_optimizer(strategy)) strategy.offload.optimizer_shares = shares();
  if (moves_parameters(strategy)) strategy.offload.parameter_shares = shares();
  return strategy;
}

TierSearch::Measure TierSearch::estimate_from(const Strategy& strategy, const MemoryUse& its_memory) const {
  return [this, its_memory, its_bound = bound_(strategy)](const Strategy& other) {
    MemoryUse memory = bound_(other);
    for (const Space space : all_spaces)
      memory.spaces[index_of(space)].arena_bytes += its_memory[space].arena_bytes - its_bound[space].arena_bytes;
    return memory;
  };
}

std::optional<Strategy> TierSearch::fit_host(const Strategy& strategy, Space to, const Measure& exact) const {
  const auto moved = [&](int amount) {
    return to == Space::device ? arranged(strategy, amount, 0) : arranged(strategy, 0, amount);
  };
  const int end = to == Space::device ? whole_share : most_spilled + 1;
  Measure estimate = bound_;
  for (int amount = 0;; ++amount) {
    amount = first_where(amount, end, [&](int one) { return host_fits(estimate(moved(one))); });
    if (amount == end) return std::nullopt;
    const MemoryUse memory = exact(moved(amount));
    if (host_fits(memory)) return moved(amount);
    estimate = estimate_from(moved(amount), memory);
  }
}

std::optional<Strategy> TierSearch::fill_device(const Strategy& strategy, const Measure& exact) const {
  Measure estimate = estimate_from(strategy, exact(strategy));
  const auto keeping = [&](int kept) {
    const int spilled = first_where(0, uses_disk(strategy) ? most_spilled : 0,
                                    [&](int one) { return host_fits(estimate(arranged(strategy, kept, one))); });
    return arranged(strategy, kept, spilled);
  };
  const auto overflows = [&](int kept) {
    return MemoryLimits{.device = limits_.device, .both = limits_.both}.excess(estimate(keeping(kept))) > 0;
  };
  // Each attempt costs a plan, so the search gives up if a few corrections of the estimate are not enough.
  for (int attempt = 0, end = whole_share; attempt < 4; ++attempt) {
    end = first_where(1, end, overflows) - 1;
    if (end == 0) break;
    Strategy filled = keeping(end);
    const MemoryUse memory = exact(filled);
    if (limits_.excess(memory) == 0) return filled;
    estimate = estimate_from(filled, memory);
  }
  return std::nullopt;
}

}  // namespace shardwise
