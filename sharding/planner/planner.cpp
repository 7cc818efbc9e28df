// The planner lists candidates from the table in dimensions.cpp, and searches them best first. It knows a candidate's
// time first as a lower bound, then from a simulation, and last with the recompute levels that really fit. So most
// candidates are never written as a plan.
//
// An offload at first moves all of its state to the host. If the host is too small, one candidate keeps just enough on
// the device, and a second puts just enough on the disk. If communication slows a candidate down, it is also tried with
// sharding groups. At the end, the winners use any spare device memory to offload less.
#include "sharding/planner/planner.h"

#include <algorithm>
#include <cmath>
#include <set>

#include "runtime/sorting.h"
#include "sharding/planner/best_first.h"
#include "sharding/planner/dimensions.h"
#include "sharding/planner/fitting.h"

namespace shardwise {
namespace {

constexpr size_t most_choices = 4;

// The simplest come first, and so win among equally fast ones.
std::vector<Candidate> list_candidates(const Fitter& fitter, int64_t samples) {
  const PlanningProblem& problem = fitter.problem();
  std::vector<Candidate> candidates;
  for (const Strategy& strategy : all_combinations(problem.job, problem.search_space, fitter.ranks(), samples)) {
    candidates.push_back({strategy});
    if (problem.search_space.disk && fitter.may_overflow_host(strategy)) candidates.push_back({strategy, Space::disk});
  }
  sort_stably(candidates, [](const Candidate& c) {
    return std::tuple(c.family(), c.strategy.tile_tokens, c.strategy.batch.wave, -c.strategy.micro_batch_tokens());
  });
  return candidates;
}

// Finds the fastest candidate that fits in each of the few fastest families, and in any simpler family that is nearly
// as fast.
class FastestSearch {
 public:
  FastestSearch(const Fitter& fitter, const std::vector<Candidate>& candidates) : fitter_(fitter) {
    for (const Candidate& candidate : candidates) add(candidate);
  }

  std::vector<Choice> run() {
    search_.run([&](const Estimate& next) { return found_.size() < most_choices || next.seconds <= tolerable_; },
                std::bind_front(&FastestSearch::refine, this));
    return found_;
  }

 private:
  // How an estimate was made. Each step can only add raises and time.
  enum class Basis : uint8_t { passes, simulation, exact_fit };
  struct Estimate {
    float seconds;  // a float, so that rounding breaks no tie
    size_t candidate;
    Basis basis;
    int64_t raises;
    auto operator<=>(const Estimate&) const = default;
  };

  Strategy strategy_of(const Estimate& estimate) const {
    return fitter_.raised(fitted_[estimate.candidate], estimate.raises);
  }

  // Returns the estimated seconds.
  double push(size_t candidate, Basis basis, int64_t raises) {
    const Strategy strategy = fitter_.raised(fitted_[candidate], raises);
    const double seconds =
        basis == Basis::passes ? fitter_.bounds().least_seconds(strategy) : fitter_.batch_seconds(strategy);
    search_.push({static_cast<float>(seconds), candidate, basis, raises});
    return seconds;
  }

  // Returns whether the candidate fits.
  bool fit_and_push(size_t candidate, Basis basis) {
    const std::optional<Fit> fit =
        fitter_.fit(candidates_[candidate], basis == Basis::exact_fit ? Accuracy::exact : Accuracy::lower_bound);
    if (!fit) return false;
    fitted_[candidate] = fit->strategy;
    push(candidate, basis, fit->raises);
    return true;
  }

  void add(const Candidate& candidate) {
    candidates_.push_back(candidate);
    fitted_.emplace_back();
    fit_and_push(candidates_.size() - 1, Basis::passes);
  }

  void refine(const Estimate& estimate) {
    const size_t candidate = estimate.candidate;
    const bool may_win = estimate.seconds <= tolerable_ && complexity_of(fitted_[candidate]) < least_complexity_;
    if (found_families_.contains(candidates_[candidate].family()) || (found_.size() >= most_choices && !may_win))
      return;
    switch (estimate.basis) {
      case Basis::passes:
        // While the lower bounds on memory prove too low, it is quicker to ask what fits before asking what is fast.
        if (!bounds_are_too_low_ || fitter_.fit(candidates_[candidate], Accuracy::exact)) simulate(estimate);
        break;
      case Basis::simulation: bounds_are_too_low_ = !fit_and_push(candidate, Basis::exact_fit) && found_.empty(); break;
      case Basis::exact_fit: accept_if_it_fits(estimate, may_win); break;
    }
  }

  // Sharding groups cost memory. They pay only if the strategy waits for traffic that it repeats within a step.
  void simulate(const Estimate& estimate) {
    const double seconds = push(estimate.candidate, Basis::simulation, estimate.raises);
    const Strategy s = strategy_of(estimate);
    const bool repeats_traffic = s.stage == 3 || (s.stage == 2 && s.batch.wave < s.batch.accumulation);
    if (!fitter_.problem().search_space.groups || s.shard_ranks > 0 || !repeats_traffic ||
        seconds <= worthwhile_speedup * fitter_.bounds().least_seconds(s))
      return;
    Candidate grouped = candidates_[estimate.candidate];
    for (const int size : group_sizes(fitter_.bounds().hosts(), fitter_.ranks())) {
      grouped.strategy.shard_ranks = size;
      add(grouped);
    }
  }

  void accept_if_it_fits(const Estimate& estimate, bool may_win) {
    const Strategy strategy = strategy_of(estimate);
    // A runner-up is only shown, so its whole plan is not worth writing.
    const MemoryUse memory = may_win ? fitter_.memory_of(strategy) : fitter_.memory_of_first_waves(strategy);
    if (fitter_.problem().limits.excess(memory) > 0) {
      if (estimate.raises < fitter_.most_raises()) push(estimate.candidate, Basis::exact_fit, estimate.raises + 1);
      return;
    }
    found_.push_back({strategy, memory, fitter_.step_seconds(strategy)});
    found_families_.insert(candidates_[estimate.candidate].family());
    tolerable_ = worthwhile_speedup * found_.front().step_seconds;
    least_complexity_ = std::min(least_complexity_, complexity_of(strategy));
  }

  const Fitter& fitter_;
  BestFirst<Estimate> search_;
  std::vector<Candidate> candidates_;
  std::vector<Strategy> fitted_;  // each candidate with the shares of its offloads so far
  std::vector<Choice> found_;
  std::set<int> found_families_;
  double tolerable_ = INFINITY;  // A simpler strategy still wins with a step of this length.
  int least_complexity_ = INT32_MAX;
  bool bounds_are_too_low_ = false;
};

// Of each family, the candidate with the smallest waves and micro-batches, and with tiles.
std::map<int, Candidate> leanest_of_families(const std::vector<Candidate>& candidates) {
  const auto size = [](const Strategy& s) {
    return std::tuple(s.batch.wave * s.micro_batch_tokens(), s.micro_batch_tokens(), -s.tile_tokens);
  };
  std::map<int, Candidate> leanest;
  for (const Candidate& candidate : candidates) {
    Candidate& kept = leanest.try_emplace(candidate.family(), candidate).first->second;
    if (size(candidate.strategy) < size(kept.strategy)) kept = candidate;
  }
  return leanest;
}

// Returns the strategy that exceeds the limits least, if it does so by less than `excess_to_beat`.
std::optional<Choice> least_exceeding(const PlanningProblem& problem, int ranks, int64_t samples,
                                      int64_t excess_to_beat) {
  const Fitter fitter(problem, ranks);
  std::optional<Choice> best;
  const auto may_win = [&](const std::optional<Strategy>& s) {
    return s && problem.limits.excess(fitter.bounds().least_memory(fitter.raised(*s, fitter.most_raises()))) <
                    excess_to_beat;
  };
  const auto consider = [&](const std::optional<Strategy>& s) {
    if (!s || !may_win(s)) return;
    const Strategy strategy = fitter.raised(*s, fitter.most_raises());
    const MemoryUse memory = fitter.memory_of_first_waves(strategy);
    if (problem.limits.excess(memory) >= excess_to_beat) return;
    best = {strategy, memory};
    excess_to_beat = problem.limits.excess(memory);
  };
  for (const auto& [family, candidate] : leanest_of_families(list_candidates(fitter, samples))) {
    if (candidate.overflow == Space::device) consider(candidate.strategy);
    if (fitter.may_overflow_host(candidate.strategy) &&
        may_win(fitter.with_host_fitted(candidate, Accuracy::lower_bound)))
      consider(fitter.with_host_fitted(candidate, Accuracy::exact));
  }
  return best;
}

}  // namespace

std::vector<Choice> choose_strategy(const PlanningProblem& problem) {
  const Fitter fitter(problem, problem.job.ranks);
  std::vector<Choice> found = FastestSearch(fitter, list_candidates(fitter, problem.job.batch_size())).run();
  if (found.empty()) return found;
  if (fitter.can_move_shares(found.front().strategy)) {
    for (Choice& choice : found) {
      if (fitter.can_move_shares(choice.strategy)) choice = fitter.with_device_filled(choice);
    }
    sort_stably(found, [](const Choice& choice) { return static_cast<float>(choice.step_seconds); });
  }
  const double tolerable = worthwhile_speedup * found.front().step_seconds;
  const auto simplest = std::ranges::min_element(
      found, {}, [&](const Choice& c) { return c.step_seconds <= tolerable ? complexity_of(c.strategy) : INT32_MAX; });
  std::rotate(found.begin(), simplest, std::next(simplest));
  if (found.size() > most_choices) found.resize(most_choices);
  return found;
}

bool any_strategy_fits(const PlanningProblem& problem) {
  return least_exceeding(problem, problem.job.ranks, problem.job.batch_size(), /*excess_to_beat=*/1).has_value();
}

Choice nearest_strategy(const PlanningProblem& problem) {
  const Job& job = problem.job;
  return least_exceeding(problem, job.ranks, job.batch_size(), INT64_MAX).value_or(Choice{job.strategy});
}

std::optional<EnoughRanks> enough_ranks(const PlanningProblem& problem, int most,
                                        const std::function<MemoryLimits(int)>& limits_on) {
  const Job& job = problem.job;
  const int64_t least_rows =
      problem.search_space.micro_batch || job.strategy.packs() ? 1 : job.strategy.batch.micro_batch;
  std::vector<int64_t> counts = divisors(job.batch_size() / least_rows);
  while (counts.back() < most) counts.push_back(2 * counts.back());
  for (const int64_t ranks : counts) {
    if (ranks <= job.ranks || ranks > most) continue;
    PlanningProblem larger = problem;
    larger.limits = limits_on(static_cast<int>(ranks));
    const int64_t samples = ranks * std::max(least_rows, job.batch_size() / ranks);
    if (least_exceeding(larger, static_cast<int>(ranks), samples, /*excess_to_beat=*/1))
      return EnoughRanks{static_cast<int>(ranks), ranks * least_rows > job.batch_size()};
  }
  return std::nullopt;
}

}  // namespace shardwise
