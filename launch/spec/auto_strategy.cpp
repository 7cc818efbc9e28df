#include "launch/spec/auto_strategy.h"

#include "launch/spec/report.h"
#include "launch/spec/strategy_config.h"
#include "runtime/error.h"
#include "runtime/io/text.h"

namespace shardwise {
namespace {

MemoryLimits least_over_ranks(MemoryLimits limits, Communicator& communicator) {
  for (std::optional<int64_t>* limit : {&limits.device, &limits.host, &limits.both}) {
    const int64_t least = -all_reduce_max(communicator, -limit->value_or(INT64_MAX));
    if (least < INT64_MAX) *limit = least;
  }
  return limits;
}

[[noreturn]] void refuse_all(const RunSpec& spec, const AvailableMemory& available, const PlanningProblem& problem) {
  // Until a host of GPUs is full, more ranks share its memory.
  const int per_host = spec.figures.machine.ranks_per_host;
  const bool fills_hosts = spec.hardware_file && per_host < INT32_MAX && available.ranks < per_host;
  const Shortfall shortfall = find_shortfall(problem, [&](int ranks) {
    AvailableMemory shared = available;
    shared.ranks = std::min(ranks, per_host);
    return fills_hosts ? limits_within(spec, shared) : problem.limits;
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
std::optional<Strategy> earlier_choice(const RunSpec& spec, const PlanningProblem& problem) {
  const Path path = spec.output_dir / "resolved_config.json";
  if (!exists(path) || exists(spec.output_dir / "final")) return std::nullopt;
  try {
    Config earlier({path}, {});
    Strategy strategy = read_strategy(earlier, spec.job->ranks, spec.job->model.block_count(), spec.hardware);
    strategy.sequence_length = spec.job->strategy.sequence_length;
    if (!problem.search_space.allows(spec.job->strategy, strategy)) return std::nullopt;
    const Job job(spec.job->model, strategy, {spec.job->mode, 0, spec.job->ranks, problem.workspace_bytes(strategy)});
    return problem.limits.excess(forecast(job).memory) == 0 ? std::optional(strategy) : std::nullopt;
  } catch (const InputError&) {
    return std::nullopt;  // it was for other ranks, or another model
  }
}

std::string explain(const RunSpec& spec, const std::vector<Choice>& choices) {
  std::string text = fmt::format("the shortest predicted step that fits, by the figures of {}:", spec.figures.name);
  for (const Choice& choice : choices) {
    text += fmt::format("\n{:<9} {:>9}  {}\n{:<20} {}", &choice == &choices.front() ? "chosen" : "runner-up",
                        format_seconds(choice.step_seconds), describe_choice(choice.strategy), "",
                        arena_sizes(choice.memory));
  }
  return text;
}

}  // namespace

void settle_strategy(RunSpec& spec, const AvailableMemory& available, Communicator& communicator) {
  if (!spec.search_space) return;
  const MemoryLimits limits = least_over_ranks(limits_within(spec, available), communicator);
  std::string chosen;
  fail_together(communicator, [&] {
    if (communicator.rank() != 0) return;
    const PlanningProblem problem{*spec.job, spec.search_space.value_or(SearchSpace{}), limits, spec.deployment(),
                                  std::bind_front(&RunSpec::workspace_bytes, &spec)};
    std::optional<Strategy> strategy =
        !available.planned && spec.job->mode == Mode::train ? earlier_choice(spec, problem) : std::nullopt;
    spec.explanation = "the strategy of this run's earlier start, which still fits";
    if (!strategy) {
      const std::vector<Choice> choices = choose_strategy(problem);
      if (choices.empty()) refuse_all(spec, available, problem);
      strategy = choices.front().strategy;
      spec.explanation = explain(spec, choices);
    }
    const Strategy& s = *strategy;
    chosen = Json(std::tuple(s.stage, s.micro_batch, s.accumulation, s.wave, s.offload_optimizer, s.offload_parameters,
                             s.offload_activations, s.recompute))
                 .dump();
  });
  Strategy s = spec.job->strategy;
  const Json all = Json::parse(broadcast_text(communicator, chosen));
  std::apply([&, index = 0](auto&... members) mutable { (all.at(index++).get_to(members), ...); },
             std::tie(s.stage, s.micro_batch, s.accumulation, s.wave, s.offload_optimizer, s.offload_parameters,
                      s.offload_activations, s.recompute));
  spec.adopt(s);
}

}  // namespace shardwise
