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
std::optional<Strategy> earlier_choice(const StatedRun& stated, const PlanningProblem& problem) {
  if (exists(stated.output.folder / "final")) return std::nullopt;
  const Job& given = problem.job;
  try {
    if (stated.earlier.resolved_config.empty()) return std::nullopt;
    const Settings earlier(std::vector<Source>{{resolved_config_name, stated.earlier.resolved_config}});
    Strategy strategy = read_strategy(earlier, given.ranks, given.model.block_count(), stated.platform.hardware);
    strategy = fitted_to_rows(strategy, earlier, given.strategy.batch.sequence_length, given.strategy.batch.lengths,
                              given.ranks);
    strategy.save_in_background = given.strategy.save_in_background;
    strategy.attention_kernel = given.strategy.attention_kernel;
    if (!problem.search_space.allows(given.strategy, strategy, given.ranks)) return std::nullopt;
    const MemoryUse memory = forecast(*job_with(stated, strategy).job).memory;
    return problem.limits.excess(memory) == 0 ? std::optional(strategy) : std::nullopt;
  } catch (const InputError&) {
    return std::nullopt;  // it was for other ranks, or another model
  }
}

std::string explain(const StatedRun& stated, const std::vector<Choice>& choices) {
  std::string text =
      fmt::format("the simplest strategy that fits within 3% of the shortest predicted step, by the figures of {}:",
                  stated.platform.figures.name);
  for (const Choice& choice : choices) {
    text += fmt::format("\n{:<9} {:>9}  {}\n{:<20} {}", &choice == &choices.front() ? "chosen" : "runner-up",
                        format_seconds(choice.step_seconds), describe_choice(choice.strategy), "",
                        arena_sizes(choice.memory));
  }
  return text;
}

// A stated host_memory_limit is for the arena alone.
MemoryLimits beside_plan(MemoryLimits limits, const StatedRun& stated, int64_t plan_bytes) {
  if (limits.host && limits.host != stated.limits.host) *limits.host -= plan_bytes;
  if (limits.both) *limits.both -= plan_bytes;
  return limits;
}

// Returns the strategy, and why it was chosen.
std::pair<Strategy, std::string> choose(const StatedRun& stated, const AvailableMemory& available,
                                        const MemoryLimits& limits) {
  const SettledJob given = job_with(stated, stated.strategy);
  PlanningProblem problem = planning_problem(given, stated.search_space.value_or(SearchSpace{}), limits);
  if (!available.planned && stated.mode == Mode::train) {
    if (const std::optional<Strategy> earlier = earlier_choice(stated, problem))
      return {*earlier, "the strategy of this run's earlier start, which still fits"};
  }
  // The plan itself takes RAM too, and how much is known only once it has been chosen.
  for (int64_t plan_bytes = 0;;) {
    const std::vector<Choice> choices = choose_strategy(problem);
    if (choices.empty()) throw Shortfall(describe_shortfall(stated, available, problem));
    const Choice& best = choices.front();
    if (available.host) plan_bytes = std::max(plan_bytes, forecast(*job_with(stated, best.strategy).job).plan_bytes);
    problem.limits = beside_plan(limits, stated, plan_bytes);
    if (problem.limits.excess(best.memory) == 0) return {best.strategy, explain(stated, choices)};
  }
}

// The buffer is worth its memory only if steps follow a save, and would undo what a disk is for. It must fit twice,
// since the file goes through the page cache.
bool background_saves_suit(const StatedRun& stated, Strategy strategy, AvailableMemory available) {
  const SaveOptions& saving = stated.output.saving;
  const bool saves_on_the_way = saving.minutes > 0 || saving.by_epoch || stated.training.best ||
                                (saving.steps > 0 && stated.training.steps > saving.steps);
  if (!saves_on_the_way || uses_disk(strategy)) return false;
  strategy.save_in_background = true;
  const SettledJob settled = job_with(stated, strategy);
  const Forecast planned = forecast(*settled.job);
  if (available.host)
    available.host->bytes -= (planned.plan_bytes + settled.job->state_shard_bytes()) * available.ranks;
  return limits_within(stated, available).excess(planned.memory) == 0;
}

}  // namespace

SettledJob settle_strategy(const StatedRun& stated, const AvailableMemory& available, Communicator& communicator) {
  Strategy strategy = stated.strategy;
  std::string explanation;
  if (stated.search_space) {
    const MemoryLimits limits = least_over_ranks(limits_within(stated, available), communicator);
    fail_together(communicator, [&] {
      if (communicator.rank() == 0) std::tie(strategy, explanation) = choose(stated, available, limits);
    });
    const Json chosen = parse_own_json(broadcast_text(communicator, json_text(chosen_values(strategy))));
    strategy = with_chosen_values(strategy, chosen.get<ChosenValues>());
  }
  if (stated.mode == Mode::train && !stated.output.saving.in_background) {
    const bool suit =
        compute_together(communicator, [&] { return background_saves_suit(stated, strategy, available); });
    strategy.save_in_background = all_reduce_max(communicator, suit ? 0 : 1) == 0;
  }
  return compute_together(communicator, [&] { return job_with(stated, strategy, explanation); });
}

}  // namespace shardwise
