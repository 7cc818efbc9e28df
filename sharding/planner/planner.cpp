// A candidate is a strategy without its recompute levels. Those form a ladder, whose every rung raises one block by one
// level: going up, memory falls and time rises, so a candidate's best is its lowest rung that fits. The search is best
// first, over lower bounds on time that are refined only when needed, so most candidates are never written as a plan.
//
// An offload moves everything to the host at first. Where the host cannot take that, a candidate keeps just enough on
// the device, or has a twin that puts just enough on the disk. One that loses time to something else than its passes
// gets twins with groups. Last, the winners fill what is left of the device.
#include "sharding/planner/planner.h"

#include <algorithm>
#include <cmath>
#include <queue>
#include <set>

#include "runtime/sorting.h"
#include "sharding/engine.h"
#include "sharding/packing.h"
#include "sharding/planner/choices.h"
#include "sharding/planner/lower_bounds.h"
#include "sharding/planner/tiers.h"
#include "sharding/schedule/gathers.h"
#include "sharding/schedule/schedule.h"

namespace shardwise {
namespace {

constexpr size_t most_choices = 4;

// Cuts a step down to its first waves. The later ones repeat those, and would only make its plan longer.
Strategy first_waves(Strategy strategy, int64_t waves) {
  strategy.batch.accumulation = std::min(
      strategy.batch.accumulation, waves * strategy.batch.wave + strategy.batch.accumulation % strategy.batch.wave);
  return strategy;
}

// Each offload, a disk and groups count as one.
int complexity_of(const Strategy& s) {
  const std::array used{s.offload.optimizer, s.offload.parameters, s.offload.activations, uses_disk(s),
                        s.shard_ranks > 0};
  return static_cast<int>(std::ranges::count(used, true));
}

// Of the plans that do not depend on the waves or on what is recomputed.
MemoryUse memory_outside_steps(const Job& job) {
  MemoryUse memory = place(load_plan(job)).memory;
  memory.cover(place(refresh_plan(job)).memory);
  if (job.mode() != Mode::train) return memory;
  for (const auto plan_of : {save_plan, load_states_plan, save_state_plan}) memory.cover(place(plan_of(job)).memory);
  return memory;
}

// The search comes back to many strategies, and each answer costs a plan.
template <class Answer>
class Memo {
 public:
  explicit Memo(std::function<Answer(const Strategy&)> compute) : compute_(std::move(compute)) {}

  Answer operator()(const Strategy& strategy) const {
    const auto known = std::ranges::find(answers_, strategy, &std::pair<Strategy, Answer>::first);
    return known != answers_.end() ? known->second : answers_.emplace_back(strategy, compute_(strategy)).second;
  }

 private:
  std::function<Answer(const Strategy&)> compute_;
  mutable std::vector<std::pair<Strategy, Answer>> answers_;
};

struct Candidate {
  Strategy strategy;
  Space relief = Space::device;  // for a host that is too small
};

// A candidate's time is known from its passes alone, then from a simulation, and last at the rung that really fits.
// Each refinement can only raise its rung and its time.
enum class Known : uint8_t { passes, streams, rung };
struct QueueEntry {
  float seconds;  // so that rounding breaks no tie
  size_t candidate;
  Known known;
  int64_t rung;
  auto operator<=>(const QueueEntry&) const = default;
};

class Search {
 public:
  // For `ranks` that take `samples` between them in a step.
  Search(const PlanningProblem& problem, int ranks, int64_t samples)
      : problem_(problem),
        job_(problem.job),
        ranks_(ranks),
        bounds_(problem, ranks),
        free_blocks_(std::ranges::count(problem.search_space.recompute, true)),
        tiers_(problem.search_space, problem.limits, [this](const Strategy& s) { return bounds_.least_memory(s); }) {
    const Strategy& given = job_.strategy;
    for (Strategy strategy : micro_batch_choices(given, problem.search_space.micro_batch, samples, ranks)) {
      if (strategy.micro_batch_tokens() > INT32_MAX ||
          strategy.batch.accumulation > most_accumulation(job_.model.block_count()))
        continue;
      // A tile that takes the whole micro-batch would change nothing.
      const int64_t tile = strategy.micro_batch_tokens() > given.efficient_rows ? given.efficient_rows : 0;
      for (const int64_t tile_tokens :
           problem.search_space.tiles ? std::set<int64_t>{0, tile} : std::set{given.tile_tokens}) {
        strategy.tile_tokens = tile_tokens;
        bounds_.add_costs(strategy);
        add_waves(strategy);
      }
    }
    // Of equally fast candidates, the simplest wins.
    std::ranges::sort(candidates_, {}, [](const Candidate& c) {
      return std::tuple(kind_of(c), c.strategy.tile_tokens, c.strategy.batch.wave, -c.strategy.micro_batch_tokens());
    });
  }
  Search(const Search&) = delete;
  Search& operator=(const Search&) = delete;

  std::vector<Choice> best() const;
  std::optional<Choice> closest(bool only_if_it_fits) const;

 private:
  static int kind_of(const Candidate& candidate) {
    const Strategy& s = candidate.strategy;
    return s.stage + (s.offload.activations ? 4 : 0) + (s.offload.optimizer ? 8 : 0) + (s.offload.parameters ? 16 : 0) +
           (candidate.relief == Space::disk ? 32 : 0) + (s.shard_ranks > 0 ? 64 : 0);
  }
  bool trains() const { return job_.mode() == Mode::train; }
  int64_t top_rung() const { return trains() ? (recompute_levels - 1) * free_blocks_ : 0; }

  void add_waves(Strategy strategy) {
    const SearchSpace& free = problem_.search_space;
    const int64_t given = strategy.packs() ? strategy.batch.wave : job_.strategy.batch.wave;
    for (const int64_t wave : choices(free.wave, free.one_wave ? strategy.batch.accumulation : given,
                                      thinned(divisors(usual_step(strategy, ranks_).batch.accumulation), 6))) {
      strategy.batch.wave = wave;
      if (wave <= strategy.batch.accumulation) add_candidates(strategy);
    }
  }

  void add_candidate(Strategy strategy) {
    const SearchSpace& free = problem_.search_space;
    if (free.offload_optimizer && trains()) strategy.offload.optimizer_shares = {};
    if (free.offload_parameters) strategy.offload.parameter_shares = {};
    if (free.groups) strategy.shard_ranks = 0;
    candidates_.push_back({strategy});
    if (free.disk && may_need_relief(strategy)) candidates_.push_back({strategy, Space::disk});
  }

  void add_candidates(Strategy strategy) {
    const SearchSpace& free = problem_.search_space;
    const Strategy& given = job_.strategy;
    for (const int stage : choices(free.stage, given.stage, {0, 1, 2, 3})) {
      for (const bool optimizer : choices(free.offload_optimizer && trains(), given.offload.optimizer, {false, true})) {
        for (const bool parameters : choices(free.offload_parameters, given.offload.parameters, {false, true})) {
          for (const bool activations :
               choices(free.offload_activations && trains(), given.offload.activations, {false, true})) {
            std::tie(strategy.stage, strategy.offload.optimizer, strategy.offload.parameters,
                     strategy.offload.activations) = std::tuple(stage, optimizer, parameters, activations);
            if (stage == 3 || !parameters) add_candidate(strategy);
          }
        }
      }
    }
  }

  // The first blocks are raised first, since their activations are held the longest.
  Strategy at_rung(Strategy strategy, int64_t rung) const {
    int64_t free = 0;
    for (size_t block = 0; block < strategy.recompute.size() && trains(); ++block) {
      if (problem_.search_space.recompute[block])
        strategy.recompute[block] = static_cast<Recompute>((rung + free_blocks_ - 1 - free++) / free_blocks_);
    }
    return strategy;
  }

  bool may_fit(const Strategy& strategy) const { return problem_.limits.excess(bounds_.least_memory(strategy)) == 0; }
  MemoryUse memory_of(const Strategy& strategy) const { return forecast(bounds_.job_with(strategy)).memory; }

  // The later waves of a step seldom need more.
  MemoryUse place_first_waves(const Strategy& strategy) const {
    const Job job = bounds_.job_with(first_waves(strategy, 2));
    const auto [entry, is_new] = outside_steps_.try_emplace({storage_key(strategy), strategy.micro_batch_tokens()});
    if (is_new) entry->second = memory_outside_steps(job);
    MemoryUse memory = entry->second;
    memory.cover(place(evaluation_plan(job)).memory);
    if (trains()) memory.cover(place(training_plan(job)).memory);
    return memory;
  }

  // Groups only take memory, unless the same strategy without them waits for traffic that they would not repeat.
  std::vector<Candidate> twins_with_groups(Candidate candidate, const Strategy& simulated, double seconds) const {
    const bool repeats =
        simulated.stage == 3 || (simulated.stage == 2 && simulated.batch.wave < simulated.batch.accumulation);
    if (!problem_.search_space.groups || simulated.shard_ranks > 0 || !repeats ||
        seconds <= worthwhile_speedup * bounds_.least_seconds(simulated))
      return {};
    std::vector<Candidate> twins;
    for (const int size : group_sizes(bounds_.hosts(), ranks_)) {
      candidate.strategy.shard_ranks = size;
      twins.push_back(candidate);
    }
    return twins;
  }

  bool may_need_relief(const Strategy& strategy) const {
    return tiers_.can_move(strategy) && (problem_.limits.host || problem_.limits.both);
  }
  // The candidate with the shares that its host needs, by the lower bound or exactly. None for a twin that turns out to
  // need no disk.
  std::optional<Strategy> relieved(const Candidate& candidate, bool exactly) const {
    if (!may_need_relief(candidate.strategy)) return candidate.strategy;
    const std::optional<Strategy> strategy = tiers_.relieve_host(
        at_rung(candidate.strategy, top_rung()), candidate.relief,
        [&](const Strategy& s) { return exactly ? memory_of_first_waves_(s) : bounds_.least_memory(s); });
    if (candidate.relief == Space::device) return strategy.value_or(candidate.strategy);
    return strategy && (!exactly || uses_disk(*strategy)) ? strategy : std::nullopt;
  }

  // Spare device memory can hold either activations or state, so it tries the choice's own levels and the highest.
  Choice with_device_filled(Choice choice) const {
    constexpr double worth_a_share = 0.99;
    const Strategy start = choice.strategy;
    const Strategy leanest = at_rung(start, top_rung());
    for (const Strategy& base : start == leanest ? std::vector{start} : std::vector{start, leanest}) {
      const std::optional<Strategy> filled = tiers_.fill_device(base, std::cref(memory_of_first_waves_));
      if (!filled) continue;
      const double seconds = step_seconds_(*filled);
      if (seconds > worth_a_share * choice.step_seconds) continue;
      if (const MemoryUse memory = memory_of(*filled); problem_.limits.excess(memory) == 0)
        choice = {*filled, memory, seconds};
    }
    return choice;
  }
  std::vector<Choice> best_before_filling() const;

  // A level may need more memory than the one below, for its scratch, so whole levels are tried in turn. The same rungs
  // are asked whatever the limit, so a larger one never ends higher.
  template <class Fits>
  int64_t lowest_rung(const Strategy& candidate, const Fits& fits) const {
    int64_t low = 0;
    int64_t high = 0;
    while (!fits(at_rung(candidate, high))) {
      low = high + 1;
      if (high == top_rung()) return low;
      high += free_blocks_;
    }
    while (low < high) {
      const int64_t middle = (low + high) / 2;
      fits(at_rung(candidate, middle)) ? high = middle : low = middle + 1;
    }
    return low;
  }

  // The candidate with its shares, and its lowest rung that fits, by the lower bound or exactly.
  std::optional<std::pair<Strategy, int64_t>> lowest_fit(const Candidate& candidate, bool exactly) const {
    const std::optional<Strategy> strategy = relieved(candidate, exactly);
    if (!strategy) return std::nullopt;
    const int64_t rung = lowest_rung(*strategy, [&](const Strategy& s) {
      return may_fit(s) && (!exactly || problem_.limits.excess(memory_of_first_waves_(s)) == 0);
    });
    return rung <= top_rung() ? std::optional(std::pair(*strategy, rung)) : std::nullopt;
  }

  // For the samples of a whole step, so that evaluations with waves of any size compare.
  double seconds_of(const Strategy& strategy, Known known) const {
    if (known == Known::passes) return bounds_.least_seconds(strategy);
    const Strategy usual = usual_step(strategy, ranks_);
    const double waves = trains() ? 1 : static_cast<double>(divide_up(usual.batch.accumulation, usual.batch.wave));
    return waves * step_seconds_(strategy);
  }

  const PlanningProblem& problem_;
  const Job& job_;
  int ranks_;
  LowerBounds bounds_;
  int64_t free_blocks_;
  TierSearch tiers_;
  mutable std::map<std::pair<StorageKey, int64_t>, MemoryUse> outside_steps_;  // also by the size of a micro-batch
  Memo<MemoryUse> memory_of_first_waves_{[this](const Strategy& s) { return place_first_waves(s); }};
  Memo<double> step_seconds_{
      [this](const Strategy& s) { return predict_step(bounds_.job_with(s), problem_.deployment); }};
  std::vector<Candidate> candidates_;
};

std::vector<Choice> Search::best() const {
  std::vector<Choice> found = best_before_filling();
  if (found.empty()) return found;
  if (tiers_.can_move(found.front().strategy)) {
    for (Choice& choice : found) {
      if (tiers_.can_move(choice.strategy)) choice = with_device_filled(choice);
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

std::vector<Choice> Search::best_before_filling() const {
  std::priority_queue<QueueEntry, std::vector<QueueEntry>, std::greater<>> queue;
  std::vector<Candidate> candidates = candidates_;
  std::vector<Strategy> shared(candidates.size());  // each candidate with its shares so far
  const auto offer = [&](size_t candidate, Known known, int64_t rung) {
    if (rung > top_rung()) return 0.0;
    const double seconds = seconds_of(at_rung(shared[candidate], rung), known);
    queue.push({static_cast<float>(seconds), candidate, known, rung});
    return seconds;
  };
  const auto offer_lowest = [&](size_t candidate, Known known) {
    const auto lowest = lowest_fit(candidates[candidate], /*exactly=*/known == Known::rung);
    if (!lowest) return false;
    shared[candidate] = lowest->first;
    offer(candidate, known, lowest->second);
    return true;
  };
  for (size_t candidate = 0; candidate < candidates_.size(); ++candidate) offer_lowest(candidate, Known::passes);
  const auto simulate_and_add_twins = [&](const QueueEntry& entry) {
    const double seconds = offer(entry.candidate, Known::streams, entry.rung);
    for (const Candidate& twin :
         twins_with_groups(candidates[entry.candidate], at_rung(shared[entry.candidate], entry.rung), seconds)) {
      candidates.push_back(twin);
      shared.emplace_back();
      offer_lowest(candidates.size() - 1, Known::passes);
    }
  };

  std::vector<Choice> found;
  std::set<int> kinds;
  double tolerable = INFINITY;  // a simpler strategy still wins with a step so long
  int simplest = INT32_MAX;
  bool only_misfits = false;
  while (!queue.empty() && (found.size() < most_choices || queue.top().seconds <= tolerable)) {
    const QueueEntry entry = queue.top();
    queue.pop();
    const int kind = kind_of(candidates[entry.candidate]);
    const int complexity = complexity_of(shared[entry.candidate]);
    const bool may_win = entry.seconds <= tolerable && complexity < simplest;
    if (kinds.contains(kind) || (found.size() >= most_choices && !may_win)) continue;
    if (entry.known == Known::passes) {
      // While the lower bounds prove too hopeful, it is quicker to ask what fits before asking what is fast.
      if (!only_misfits || lowest_fit(candidates[entry.candidate], /*exactly=*/true)) simulate_and_add_twins(entry);
    } else if (entry.known == Known::streams) {
      only_misfits = !offer_lowest(entry.candidate, Known::rung) && found.empty();
    } else {
      const Strategy strategy = at_rung(shared[entry.candidate], entry.rung);
      // A runner-up is only shown, and is not worth its whole plan.
      const MemoryUse memory = may_win ? memory_of(strategy) : memory_of_first_waves_(strategy);
      if (problem_.limits.excess(memory) > 0) {
        offer(entry.candidate, Known::rung, entry.rung + 1);
        continue;
      }
      found.push_back({strategy, memory, step_seconds_(strategy)});
      kinds.insert(kind);
      tolerable = worthwhile_speedup * found.front().step_seconds;
      simplest = std::min(simplest, complexity);
    }
  }
  return found;
}

std::optional<Choice> Search::closest(bool only_if_it_fits) const {
  // Of each kind, the candidate with the smallest waves and micro-batches, and with tiles.
  std::map<int, Candidate> leanest;
  for (const Candidate& candidate : candidates_) {
    const auto size = [](const Strategy& s) {
      return std::tuple(s.batch.wave * s.micro_batch_tokens(), s.micro_batch_tokens(), -s.tile_tokens);
    };
    Candidate& kept = leanest.try_emplace(kind_of(candidate), candidate).first->second;
    if (size(candidate.strategy) < size(kept.strategy)) kept = candidate;
  }
  std::optional<Choice> best;
  for (const auto& [kind, candidate] : leanest) {
    const int64_t to_beat = best ? problem_.limits.excess(best->memory) : (only_if_it_fits ? 1 : INT64_MAX);
    const auto may_win = [&](const std::optional<Strategy>& s) {
      return s && problem_.limits.excess(bounds_.least_memory(at_rung(*s, top_rung()))) < to_beat;
    };
    const auto consider = [&](const std::optional<Strategy>& s) {
      if (!s || !may_win(s)) return;
      const Strategy strategy = at_rung(*s, top_rung());
      const MemoryUse memory = memory_of_first_waves_(strategy);
      if (problem_.limits.excess(memory) < (best ? problem_.limits.excess(best->memory) : to_beat))
        best = {strategy, memory};
    };
    if (candidate.relief == Space::device) consider(candidate.strategy);
    if (may_need_relief(candidate.strategy) && may_win(relieved(candidate, /*exactly=*/false)))
      consider(relieved(candidate, /*exactly=*/true));
  }
  return best;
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

SearchSpace SearchSpace::everything(int blocks) {
  return {.stage = true,
          .offload_optimizer = true,
          .offload_parameters = true,
          .offload_activations = true,
          .micro_batch = true,
          .wave = true,
          .recompute = std::vector(blocks, true),
          .tiles = true,
          .shares = true,
          .groups = true};
}

bool SearchSpace::allows(const Strategy& given, const Strategy& other, int ranks) const {
  Strategy kept = other;
  if (stage) kept.stage = given.stage;
  if (offload_optimizer) kept.offload.optimizer = given.offload.optimizer;
  if (offload_parameters) kept.offload.parameters = given.offload.parameters;
  if (offload_optimizer && shares) kept.offload.optimizer_shares = given.offload.optimizer_shares;
  if (offload_parameters && shares) kept.offload.parameter_shares = given.offload.parameter_shares;
  if (groups) kept.shard_ranks = given.shard_ranks;
  if (tiles) kept.tile_tokens = given.tile_tokens;
  if (offload_activations) kept.offload.activations = given.offload.activations;
  if (wave || (one_wave && other.batch.wave == other.batch.accumulation)) kept.batch.wave = given.batch.wave;
  if (micro_batch && other.batch_size(ranks) == given.batch_size(ranks)) {
    std::tie(kept.batch.micro_batch, kept.batch.accumulation, kept.batch.token_budget, kept.batch.packed_samples) =
        std::tie(given.batch.micro_batch, given.batch.accumulation, given.batch.token_budget,
                 given.batch.packed_samples);
  }
  for (size_t block = 0; block < std::min(recompute.size(), kept.recompute.size()); ++block) {
    if (recompute[block]) kept.recompute[block] = given.recompute[block];
  }
  return kept == given && (disk || uses_disk(given) || !uses_disk(other));
}

std::vector<Choice> choose_strategy(const PlanningProblem& problem) {
  return Search(problem, problem.job.ranks, problem.job.batch_size()).best();
}

bool any_strategy_fits(const PlanningProblem& problem) {
  return Search(problem, problem.job.ranks, problem.job.batch_size()).closest(true).has_value();
}

Choice nearest_strategy(const PlanningProblem& problem) {
  const Job& job = problem.job;
  return Search(problem, job.ranks, job.batch_size()).closest(false).value_or(Choice{job.strategy});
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
    if (Search(larger, static_cast<int>(ranks), ranks * std::max(least_rows, job.batch_size() / ranks)).closest(true))
      return EnoughRanks{static_cast<int>(ranks), ranks * least_rows > job.batch_size()};
  }
  return std::nullopt;
}

}  // namespace shardwise
