#include "sharding/planner/memory_limits.h"

#include <algorithm>
#include <bitset>
#include <functional>

#include "sharding/engine.h"

namespace shardwise {
namespace {

constexpr size_t most_alternatives = 3;

// One way to change a strategy. Its price ranks what it usually costs in speed; it is no prediction.
struct Change {
  int price = 0;
  std::function<void(Strategy&)> apply;
};

// Each knob's changes exclude one another.
std::vector<std::vector<Change>> knobs(const Job& job) {
  const auto recompute = [](Recompute least) {
    return [least](Strategy& s) {
      for (Recompute& level : s.recompute) level = std::max(level, least);
    };
  };
  std::vector<Change> micro_batches;
  const int64_t rows = job.strategy.micro_batch * job.strategy.accumulation;
  for (int64_t micro = job.strategy.micro_batch; micro > 1;) {
    for (micro /= 2; rows % micro != 0;) --micro;
    micro_batches.push_back({2 + static_cast<int>(micro_batches.size()), [=](Strategy& s) {
                               s.micro_batch = micro;
                               s.accumulation = rows / micro;
                             }});
  }
  return {micro_batches,
          {{2, [](Strategy& s) { s.wave = 1; }}},
          {{1, [](Strategy& s) { s.stage = std::max(s.stage, 2); }}, {3, [](Strategy& s) { s.stage = 3; }}},
          {{1, recompute(Recompute::norms)}, {6, recompute(Recompute::block)}},
          {{8, [](Strategy& s) { s.offload_optimizer = !s.offload_optimizer; }}},
          {{9, [](Strategy& s) { s.offload_parameters = !s.offload_parameters; }}},
          {{7, [](Strategy& s) { s.offload_activations = !s.offload_activations; }}}};
}

struct Candidate {
  Strategy strategy;
  int price = 0;
  std::bitset<8> turned;  // by knob
};

std::vector<Candidate> candidates(const Job& job) {
  std::vector<Candidate> all{{job.strategy}};
  size_t knob = 0;
  for (const std::vector<Change>& changes : knobs(job)) {
    for (const Candidate& base : std::vector(all)) {
      Strategy previous = base.strategy;
      for (const Change& change : changes) {
        Candidate changed{base.strategy, base.price + change.price, std::bitset(base.turned).set(knob)};
        change.apply(changed.strategy);
        if (changed.strategy != std::exchange(previous, changed.strategy)) all.push_back(changed);
      }
    }
    ++knob;
  }
  all.erase(all.begin());
  std::erase_if(all, [](const Candidate& c) { return c.strategy.offload_parameters && c.strategy.stage < 3; });
  std::ranges::sort(all, {}, [](const Candidate& c) { return std::pair(c.price, c.turned.to_ulong()); });
  return all;
}

MemoryUse memory_with(const Job& job, const Strategy& strategy) {
  return forecast(Job(job.model, strategy, job)).memory;
}

// Waves after the second repeat it, so this is quick at any accumulation, and near enough to sift by.
Strategy two_waves_of(Strategy strategy) {
  strategy.accumulation = std::min(strategy.accumulation, 2 * strategy.wave);
  return strategy;
}

}  // namespace

int64_t MemoryLimits::excess(const MemoryUse& memory) const {
  const auto over = [](int64_t bytes, std::optional<int64_t> limit) { return limit ? bytes - *limit : 0; };
  const int64_t on_device = memory[Space::device].arena_bytes;
  const int64_t on_host = memory[Space::host].arena_bytes;
  return std::max({int64_t{0}, over(on_device, device), over(on_host, host), over(on_device + on_host, both)});
}

Alternatives find_alternatives(const Job& job, const MemoryLimits& limits) {
  Alternatives found;
  std::vector<std::bitset<8>> enough;
  for (const Candidate& candidate : candidates(job)) {
    if (std::ranges::any_of(enough, [&](auto turned) { return (candidate.turned & turned) == turned; })) continue;
    Alternative alternative{candidate.strategy, memory_with(job, two_waves_of(candidate.strategy))};
    if (limits.excess(alternative.memory) == 0) alternative.memory = memory_with(job, candidate.strategy);
    const int64_t excess = limits.excess(alternative.memory);
    if (excess == 0) {
      found.fitting.push_back(alternative);
      enough.push_back(candidate.turned);
      if (found.fitting.size() == most_alternatives) break;
    } else if (!found.closest || excess < limits.excess(found.closest->memory)) {
      found.closest = alternative;
    }
  }
  if (!found.fitting.empty()) found.closest.reset();
  if (found.closest) found.closest->memory = memory_with(job, found.closest->strategy);
  return found;
}

}  // namespace shardwise
