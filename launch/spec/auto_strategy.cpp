#include "launch/spec/auto_strategy.h"

#include "launch/spec/report.h"
#include "launch/spec/strategy_config.h"
#include "runtime/error.h"
#include "runtime/io/text.h"

namespace shardwise {
namespace {

MemoryLimits least_over_ranks(MemoryLimits limits, Communicator& communicator) {
  for (std::optional<int64_t>* limit : {&limits.device, &limits.host, &limits.both}) {
    const int64_t least = -largest_over_ranks(communicator, -limit->value_or(INT64_MAX));
    if (least < INT64_MAX) *limit = least;
  }
  return limits;
}

[[noreturn]] void refuse_all(const Setup& setup, const Room& room, const PlanningProblem& problem) {
  // Until a host of GPUs is full, more ranks share its memory.
  const int per_host = setup.figures.machine.ranks_per_host;
  const bool fills_hosts = setup.hardware_file && per_host < INT32_MAX && room.ranks < per_host;
  const Shortfall shortfall = find_shortfall(problem, [&](int ranks) {
    Room shared = room;
    shared.ranks = std::min(ranks, per_host);
    return fills_hosts ? limits_within(setup, shared) : problem.limits;
  });
  const Alternative& closest = shortfall.closest;
  std::vector<std::string> limits;
  const auto name = [&](const char* what, std::optional<int64_t> limit) {
    if (limit) limits.push_back(fmt::format("{} {}", format_bytes(*limit), what));
  };
  name("on the device", problem.limits.device);
  name("on the host", problem.limits.host);
  name("for both arenas", problem.limits.both);
  refuse("no strategy fits on {}, with {} for each. The nearest is {} over, with {}:\n  {}\n{}",
         counted(problem.job.ranks, "rank"), listed(limits, "and"), format_bytes(problem.limits.excess(closest.memory)),
         arena_sizes(closest.memory), describe_choice(closest.strategy),
         shortfall.enough_ranks
             ? fmt::format("It would fit on {} ranks {}{}.", *shortfall.enough_ranks,
                           fills_hosts ? "on such hosts" : "with as much memory each",
                           shortfall.needs_larger_batch ? ", and a larger train_batch_size" : "")
             : "More ranks would not help. Use shorter sequences or a smaller model, or leave more to the planner.");
}

// Free memory differs from start to start, and another strategy would round otherwise.
std::optional<Strategy> earlier_choice(const Setup& setup, const PlanningProblem& problem) {
  const Path path = setup.output_dir / "resolved_config.json";
  if (!exists(path) || exists(setup.output_dir / "final")) return std::nullopt;
  try {
    Settings earlier({path}, {});
    Strategy strategy = read_strategy(earlier, setup.job->ranks, setup.job->model.block_count(), setup.hardware);
    strategy.sequence_length = setup.job->strategy.sequence_length;
    if (!problem.freedom.allows(setup.job->strategy, strategy)) return std::nullopt;
    const Job job(setup.job->model, strategy,
                  {setup.job->task, 0, setup.job->ranks, problem.workspace_bytes(strategy)});
    return problem.limits.excess(forecast(job).memory) == 0 ? std::optional(strategy) : std::nullopt;
  } catch (const InputError&) {
    return std::nullopt;  // it was for other ranks, or another model
  }
}

std::string explain(const Setup& setup, const std::vector<Choice>& choices) {
  std::string text = fmt::format("the shortest predicted step that fits, by the figures of {}:", setup.figures.name);
  for (const Choice& choice : choices) {
    text += fmt::format("\n{:<9} {:>9}  {}\n{:<20} {}", &choice == &choices.front() ? "chosen" : "runner-up",
                        format_seconds(choice.step_seconds), describe_choice(choice.strategy), "",
                        arena_sizes(choice.memory));
  }
  return text;
}

}  // namespace

void settle_strategy(Setup& setup, const Room& room, Communicator& communicator) {
  if (!setup.freedom) return;
  const MemoryLimits limits = least_over_ranks(limits_within(setup, room), communicator);
  std::string chosen;
  together(communicator, [&] {
    if (communicator.rank() != 0) return;
    const PlanningProblem problem{*setup.job, setup.freedom.value_or(Freedom{}), limits, setup.deployment(),
                                  std::bind_front(&Setup::workspace_bytes, &setup)};
    std::optional<Strategy> strategy =
        !room.planned && setup.job->task == Task::train ? earlier_choice(setup, problem) : std::nullopt;
    setup.explanation = "the strategy of this run's earlier start, which still fits";
    if (!strategy) {
      const std::vector<Choice> choices = choose_strategy(problem);
      if (choices.empty()) refuse_all(setup, room, problem);
      strategy = choices.front().strategy;
      setup.explanation = explain(setup, choices);
    }
    const Strategy& s = *strategy;
    chosen = Json(std::tuple(s.stage, s.micro_batch, s.accumulation, s.wave, s.offload_optimizer, s.offload_parameters,
                             s.offload_activations, s.recompute))
                 .dump();
  });
  Strategy s = setup.job->strategy;
  const Json all = Json::parse(from_first_rank(communicator, chosen));
  std::apply([&, index = 0](auto&... members) mutable { (all.at(index++).get_to(members), ...); },
             std::tie(s.stage, s.micro_batch, s.accumulation, s.wave, s.offload_optimizer, s.offload_parameters,
                      s.offload_activations, s.recompute));
  setup.adopt(s);
}

}  // namespace shardwise
