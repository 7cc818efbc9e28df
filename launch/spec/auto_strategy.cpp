#include "launch/spec/auto_strategy.h"

#include "launch/spec/report.h"
#include "launch/spec/shortfall.h"
#include "launch/spec/strategy_config.h"
#include "runtime/error.h"
#include "runtime/io/text.h"
#include "sharding/planner/tiers.h"

namespace shardwise {
namespace {

MemoryLimits least_over_ranks(MemoryLimits limits, Communicator& communicator) {
  for (std::optional<int64_t>* limit : {&limits.device, &limits.host, &limits.both, &limits.disk}) {
    const int64_t least = -all_reduce_max(communicator, -limit->value_or(INT64_MAX));
    if (least < INT64_MAX) *limit = least;
  }
  return limits;
}

// Free memory differs from start to start, and another strategy would round differently. So a run that resumes keeps
// its strategy, as long as that fits.
std::optional<Strategy> earlier_choice(const RunSpec& spec, const PlanningProblem& problem) {
  if (exists(spec.output.folder / "final")) return std::nullopt;
  const Job& given = problem.job;
  try {
    if (spec.earlier.resolved_config.empty()) return std::nullopt;
    const Settings earlier(std::vector<Source>{{resolved_config_name, spec.earlier.resolved_config}});
    Strategy strategy = read_strategy(earlier, given.ranks, given.model.block_count(), spec.platform.hardware);
    strategy = fitted_to_rows(strategy, earlier, given.strategy.batch.sequence_length, given.strategy.batch.lengths,
                              given.ranks);
    strategy.save_in_background = given.strategy.save_in_background;
    strategy.precision.tf32 = given.strategy.precision.tf32;
    strategy.multiplies_nf4 = given.strategy.multiplies_nf4;
    strategy.attention_kernel = given.strategy.attention_kernel;
    if (!problem.search_space.allows(given.strategy, strategy, given.ranks)) return std::nullopt;
    const MemoryUse memory = forecast(*spec.job_with(strategy)).memory;
    return problem.limits.excess(memory) == 0 ? std::optional(strategy) : std::nullopt;
  } catch (const InputError&) {
    return std::nullopt;  // it was for other ranks, or another model
  }
}

std::string explain(const RunSpec& spec, const std::vector<Choice>& choices) {
  std::string text =
      fmt::format("the simplest strategy that fits within 3% of the shortest predicted step, by the figures of {}:",
                  spec.platform.figures.name);
  for (const Choice& choice : choices) {
    text += fmt::format("\n{:<9} {:>9}  {}\n{:<20} {}", &choice == &choices.front() ? "chosen" : "runner-up",
                        format_seconds(choice.step_seconds), describe_choice(choice.strategy), "",
                        arena_sizes(choice.memory));
  }
  return text;
}

// A stated host_memory_limit is for the arena alone.
MemoryLimits beside_plan(MemoryLimits limits, const RunSpec& spec, int64_t plan_bytes) {
  if (limits.host && limits.host != spec.limits.host) *limits.host -= plan_bytes;
  if (limits.both) *limits.both -= plan_bytes;
  return limits;
}

// Returns the strategy, and why it was chosen.
std::pair<Strategy, std::string> choose(const RunSpec& spec, const AvailableMemory& available,
                                        const MemoryLimits& limits) {
  const std::unique_ptr<const Job> given = spec.job_with(spec.stated_strategy);
  PlanningProblem problem = planning_problem(spec.platform, *given, spec.search_space.value_or(SearchSpace{}), limits);
  if (!available.planned && spec.mode == Mode::train) {
    if (const std::optional<Strategy> earlier = earlier_choice(spec, problem))
      return {*earlier, "the strategy of this run's earlier start, which still fits"};
  }
  // The plan itself takes RAM too, and how much is known only once it has been chosen.
  for (int64_t plan_bytes = 0;;) {
    const std::vector<Choice> choices = choose_strategy(problem);
    if (choices.empty()) throw Shortfall(describe_shortfall(spec, available, problem));
    const Choice& best = choices.front();
    if (available.host) plan_bytes = std::max(plan_bytes, forecast(*spec.job_with(best.strategy)).plan_bytes);
    problem.limits = beside_plan(limits, spec, plan_bytes);
    if (problem.limits.excess(best.memory) == 0) return {best.strategy, explain(spec, choices)};
  }
}

// The buffer is worth its memory only if steps follow a save, and would undo what a disk is for. It must fit twice,
// since the file goes through the page cache.
bool background_saves_suit(const RunSpec& spec, Strategy strategy, AvailableMemory available) {
  const SaveOptions& saving = spec.output.saving;
  const bool saves_on_the_way = saving.minutes > 0 || saving.by_epoch || spec.training.best ||
                                (saving.steps > 0 && spec.training.steps > saving.steps);
  if (!saves_on_the_way || uses_disk(strategy)) return false;
  strategy.save_in_background = true;
  const std::unique_ptr<const Job> job = spec.job_with(strategy);
  const Forecast planned = forecast(*job);
  if (available.host) available.host->bytes -= (planned.plan_bytes + job->state_shard_bytes()) * available.ranks;
  return limits_within(spec, available).excess(planned.memory) == 0;
}

}  // namespace

void settle_strategy(RunSpec& spec, const AvailableMemory& available, Communicator& communicator) {
  Strategy strategy = spec.stated_strategy;
  std::string explanation;
  if (spec.search_space) {
    const MemoryLimits limits = least_over_ranks(limits_within(spec, available), communicator);
    fail_together(communicator, [&] {
      if (communicator.rank() == 0) std::tie(strategy, explanation) = choose(spec, available, limits);
    });
    const Json chosen = parse_own_json(broadcast_text(communicator, json_text(chosen_values(strategy))));
    strategy = with_chosen_values(strategy, chosen.get<ChosenValues>());
  }
  if (spec.mode == Mode::train && !spec.output.saving.in_background) {
    const bool suit = compute_together(communicator, [&] { return background_saves_suit(spec, strategy, available); });
    strategy.save_in_background = all_reduce_max(communicator, suit ? 0 : 1) == 0;
  }
  fail_together(communicator, [&] { spec.settle(strategy, explanation); });
}

}  // namespace shardwise
