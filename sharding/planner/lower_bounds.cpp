#include "sharding/planner/lower_bounds.h"

#include <algorithm>

#include "sharding/packing.h"
#include "sharding/schedule/passes.h"

namespace shardwise {
namespace {

// The last unit's forward pass is part of its backward visit.
std::vector<Phase> phases_of(const Job& job, int unit) {
  if (job.mode() != Mode::train) return {Phase::evaluate};
  std::vector<Phase> phases;
  if (unit + 1 < std::ssize(job.model.units)) phases.push_back(Phase::forward);
  if (unit >= job.layout.first_trained_unit) phases.push_back(Phase::backward);
  return phases;
}

StateBytes state_bytes_of(const Layout& layout, const std::vector<BucketStorage>& storage) {
  StateBytes all;
  const auto add = [&](const StoredArray& array) {
    all.persistent.spaces[index_of(array.space)].arena_bytes += array.bytes();
  };
  for (size_t index = 0; index < storage.size(); ++index) {
    add(storage[index].weights);
    for (const StoredState& state : storage[index].states) {
      if (!state.is_weights) add(state);
    }
    if (!storage[index].trained) continue;
    const StoredArray& gradient = storage[index].gradient;
    if (gradient.space != Space::device) {
      add(gradient);
      continue;
    }
    all.owned_gradients += gradient.bytes();
    all.unsharded_gradients += layout.buckets[index].elements * size_of(gradient.type);
  }
  return all;
}

}  // namespace

LowerBounds::LowerBounds(const PlanningProblem& problem, int ranks)
    : problem_(problem),
      job_(problem.job),
      ranks_(ranks),
      hosts_(ranks == job_.ranks ? job_.hosts : Hosts::filled(ranks, problem.deployment.machine.ranks_per_host)),
      layout_(
          lay_out(job_.model, ranks, job_.strategy.tensor_fusion, job_.strategy.reproducible, job_.optimizer.get())) {}

Job LowerBounds::job_with(const Strategy& strategy) const {
  return {job_.model, strategy, {job_.optimizer, 0, ranks_, problem_.workspace_bytes(strategy), hosts_}};
}

std::vector<UnitCosts> LowerBounds::compute_costs(Strategy strategy) const {
  const int units = static_cast<int>(job_.model.units.size());
  std::vector<UnitCosts> costs(units);
  for (int level = 0; level < recompute_levels; ++level) {
    std::ranges::fill(strategy.recompute, static_cast<Recompute>(level));
    const Job job = job_with(strategy);
    const Job usual = job_with(usual_step(strategy, ranks_));
    for (int unit = 0; unit < units; ++unit) {
      UnitCosts& cost = costs[unit];
      const bool has_backward = unit >= job.layout.first_trained_unit;
      for (const Phase phase : phases_of(job, unit)) {
        const Visit visit = plan_visit(job, unit, phase);
        cost.seconds.at(level) += problem_.deployment.seconds_of(
            Stream::compute, (strategy.batch.lengths.mean > 0 ? plan_visit(usual, unit, phase) : visit).cost);
        cost.saved_bytes.at(level) = has_backward ? visit.saved_bytes + visit.outside_saved_bytes : 0;
        if (phase != Phase::forward) cost.scratch_bytes = std::min(cost.scratch_bytes, visit.scratch_bytes);
      }
      if (unit > 0 && has_backward)
        cost.input_bytes = job_.model.units[unit - 1]->traits().output_width * strategy.micro_batch_tokens() *
                           size_of(strategy.precision.type);
    }
  }
  return costs;
}

const std::vector<UnitCosts>& LowerBounds::costs_of(const Strategy& s) const {
  const auto [entry, is_new] = costs_.try_emplace({s.micro_batch_tokens(), s.tile_tokens});
  if (is_new) entry->second = compute_costs(s);
  return entry->second;
}

const StateBytes& LowerBounds::state_bytes(const Strategy& s) const {
  const auto [entry, is_new] = state_bytes_.try_emplace(storage_key(s));
  if (is_new) entry->second = state_bytes_of(layout_, storage_of(job_.model, layout_, s, job_.optimizer.get()));
  return entry->second;
}

template <class Visit>
void LowerBounds::for_units(const Strategy& strategy, const Visit& visit) const {
  size_t block = 0;
  const std::vector<UnitCosts>& costs = costs_of(strategy);
  for (size_t unit = 0; unit < costs.size(); ++unit) {
    const bool is_block = job_.model.units[unit]->traits().is_block;
    visit(costs[unit], is_block ? index_of(strategy.recompute[block++]) : 0, is_block && strategy.offload.activations);
  }
}

double LowerBounds::least_seconds(const Strategy& strategy) const {
  double seconds = 0;
  for_units(strategy,
            [&](const UnitCosts& cost, size_t level, bool /*offloads*/) { seconds += cost.seconds.at(level); });
  return seconds * static_cast<double>(usual_step(strategy, ranks_).batch.accumulation) * (1 - 1e-6);
}

MemoryUse LowerBounds::least_memory(const Strategy& strategy) const {
  const StateBytes& state = state_bytes(strategy);
  MemoryUse memory = state.persistent;
  int64_t& on_device = memory.spaces[index_of(Space::device)].arena_bytes;
  on_device += problem_.workspace_bytes(strategy);
  int64_t activations = costs_of(strategy).back().scratch_bytes;
  if (!trains()) {
    on_device += activations;
    return memory;
  }
  for_units(strategy, [&](const UnitCosts& cost, size_t level, bool offloads) {
    if (&cost != &costs_of(strategy).back())
      activations += strategy.batch.wave * (cost.saved_bytes.at(level) + (offloads ? 0 : cost.input_bytes));
  });
  const int64_t gradients = state.unsharded_gradients / strategy.group_size(ranks_);
  const bool outlast_a_wave = strategy.batch.accumulation >= 2 * strategy.batch.wave && !strategy.reproducible;
  on_device += outlast_a_wave ? gradients + activations : std::max(state.owned_gradients, activations);
  return memory;
}

}  // namespace shardwise
