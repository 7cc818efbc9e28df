#include "sharding/planner/fitting.h"

#include <algorithm>

#include "sharding/engine.h"
#include "sharding/packing.h"
#include "sharding/planner/dimensions.h"
#include "sharding/schedule/gathers.h"
#include "sharding/schedule/schedule.h"

namespace shardwise {
namespace {

// Cuts a step down to its first waves. The later waves repeat the first, and would only make its plan longer.
Strategy first_waves(Strategy strategy, int64_t waves) {
  strategy.batch.accumulation = std::min(
      strategy.batch.accumulation, waves * strategy.batch.wave + strategy.batch.accumulation % strategy.batch.wave);
  return strategy;
}

// The memory of the plans that do not depend on the waves or on what is recomputed.
MemoryUse memory_outside_steps(const Job& job) {
  MemoryUse memory = place(load_plan(job)).memory;
  memory.cover(place(refresh_plan(job)).memory);
  if (job.mode() != Mode::train) return memory;
  for (const auto plan_of : {save_plan, load_states_plan, save_state_plan}) memory.cover(place(plan_of(job)).memory);
  return memory;
}

template <class Answer, class Compute>
Answer remembered(std::vector<std::pair<Strategy, Answer>>& answers, const Strategy& strategy, const Compute& compute) {
  const auto known = std::ranges::find(answers, strategy, &std::pair<Strategy, Answer>::first);
  return known != answers.end() ? known->second : answers.emplace_back(strategy, compute()).second;
}

}  // namespace

double predict_step(const Job& job, const Deployment& deployment) {
  const Strategy usual = usual_step(job.strategy, job.ranks);
  if (job.mode() == Mode::evaluate)
    return simulate(evaluation_plan(Job(job.model, usual, job)), deployment).step_seconds;
  const auto with_waves = [&](int64_t waves) {
    return simulate(training_plan(Job(job.model, first_waves(usual, waves), job)), deployment).step_seconds;
  };
  const int64_t waves = usual.batch.accumulation / usual.batch.wave;
  const double three = with_waves(3);
  return waves <= 3 ? three : three + static_cast<double>(waves - 3) * (three - with_waves(2));
}

int Candidate::family() const { return family_of(strategy) + (overflow == Space::disk ? 32 : 0); }

Fitter::Fitter(const PlanningProblem& problem, int ranks)
    : problem_(problem),
      ranks_(ranks),
      bounds_(problem, ranks),
      free_blocks_(std::ranges::count(problem.search_space.recompute, true)),
      tiers_(problem.search_space, problem.limits, std::bind_front(&LowerBounds::least_memory, &bounds_)) {}

// The first blocks are raised first, since their activations are held the longest.
Strategy Fitter::raised(Strategy strategy, int64_t raises) const {
  int64_t free = 0;
  for (size_t block = 0; block < strategy.recompute.size() && trains(); ++block) {
    if (problem_.search_space.recompute[block])
      strategy.recompute[block] = static_cast<Recompute>((raises + free_blocks_ - 1 - free++) / free_blocks_);
  }
  return strategy;
}

bool Fitter::may_overflow_host(const Strategy& strategy) const {
  return tiers_.can_move(strategy) && (problem_.limits.host || problem_.limits.both);
}

std::optional<Strategy> Fitter::with_host_fitted(const Candidate& candidate, Accuracy accuracy) const {
  if (!may_overflow_host(candidate.strategy)) return candidate.strategy;
  const bool is_exact = accuracy == Accuracy::exact;
  const std::optional<Strategy> strategy =
      tiers_.fit_host(raised(candidate.strategy, most_raises()), candidate.overflow,
                      [&](const Strategy& s) { return is_exact ? memory_of_first_waves(s) : bounds_.least_memory(s); });
  if (candidate.overflow == Space::device) return strategy.value_or(candidate.strategy);
  return strategy && (!is_exact || uses_disk(*strategy)) ? strategy : std::nullopt;
}

// A recompute level may need more memory than the level below it, for its scratch. So whole levels are tried in turn,
// and only the last is bisected. The same raises are tried whatever the limit is, so more memory never gets more
// raises.
std::optional<Fit> Fitter::fit(const Candidate& candidate, Accuracy accuracy) const {
  const std::optional<Strategy> strategy = with_host_fitted(candidate, accuracy);
  if (!strategy) return std::nullopt;
  const auto fits = [&](int64_t raises) {
    const Strategy s = raised(*strategy, raises);
    return problem_.limits.excess(bounds_.least_memory(s)) == 0 &&
           (accuracy == Accuracy::lower_bound || problem_.limits.excess(memory_of_first_waves(s)) == 0);
  };
  int64_t low = 0;
  int64_t high = 0;
  while (!fits(high)) {
    if (high == most_raises()) return std::nullopt;
    low = high + 1;
    high += free_blocks_;
  }
  return Fit{*strategy, first_where(low, high, fits)};
}

// Spare device memory can hold either activations or state, so this tries both the choice's own recompute levels and
// the highest.
Choice Fitter::with_device_filled(Choice choice) const {
  constexpr double worth_a_share = 0.99;
  const Strategy start = choice.strategy;
  const Strategy leanest = raised(start, most_raises());
  for (const Strategy& base : start == leanest ? std::vector{start} : std::vector{start, leanest}) {
    const std::optional<Strategy> filled =
        tiers_.fill_device(base, std::bind_front(&Fitter::memory_of_first_waves, this));
    if (!filled) continue;
    const double seconds = step_seconds(*filled);
    if (seconds > worth_a_share * choice.step_seconds) continue;
    if (const MemoryUse memory = memory_of(*filled); problem_.limits.excess(memory) == 0)
      choice = {*filled, memory, seconds};
  }
  return choice;
}

MemoryUse Fitter::memory_of(const Strategy& strategy) const { return forecast(bounds_.job_with(strategy)).memory; }

MemoryUse Fitter::memory_of_first_waves(const Strategy& strategy) const {
  return remembered(first_waves_, strategy, [&] {
    const Job job = bounds_.job_with(first_waves(strategy, 2));
    const auto [entry, is_new] = outside_steps_.try_emplace({storage_key(strategy), strategy.micro_batch_tokens()});
    if (is_new) entry->second = memory_outside_steps(job);
    MemoryUse memory = entry->second;
    memory.cover(place(evaluation_plan(job)).memory);
    if (trains()) memory.cover(place(training_plan(job)).memory);
    return memory;
  });
}

double Fitter::step_seconds(const Strategy& strategy) const {
  return remembered(seconds_, strategy, [&] { return predict_step(bounds_.job_with(strategy), problem_.deployment); });
}

double Fitter::batch_seconds(const Strategy& strategy) const {
  const Batching usual = usual_step(strategy, ranks_).batch;
  return (trains() ? 1 : static_cast<double>(divide_up(usual.accumulation, usual.wave))) * step_seconds(strategy);
}

}  // namespace shardwise
