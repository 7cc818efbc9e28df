#include "launch/spec/shortfall.h"

#include <algorithm>

#include "launch/spec/report.h"
#include "runtime/io/text.h"

namespace shardwise {
namespace {

constexpr int most_advised_ranks = 1 << 14;
constexpr int usual_ranks_per_host = 8;
constexpr int64_t advised_rank = 16;  // of LoRA

// Each rank's limits if `ranks` shared the host. Its RAM is what the present ranks have between them.
MemoryLimits limits_when_shared(const RunSpec& spec, const AvailableMemory& available, int64_t ranks) {
  AvailableMemory shared = available;
  shared.ranks = ranks;
  MemoryLimits limits = limits_within(spec, shared);
  if (spec.limits.host) limits.host = std::min(limits.host, std::optional(*spec.limits.host / ranks * available.ranks));
  return limits;
}

std::string would_fit_on(const EnoughRanks& enough, const std::string& where) {
  return fmt::format("It would fit on {} ranks {}{}.", enough.ranks, where,
                     enough.needs_larger_batch ? ", and a larger train_batch_size" : "");
}

std::string advice_on_ranks(const RunSpec& spec, const AvailableMemory& available, const PlanningProblem& problem) {
  const bool limits_host = problem.limits.host || problem.limits.both;
  const int in_file = spec.platform.figures.machine.ranks_per_host;
  const bool knows_size = available.planned && in_file < INT32_MAX;
  std::string text;
  if (limits_host && problem.job.ranks == available.ranks) {
    const auto on_this_host = [&](int ranks) { return limits_when_shared(spec, available, ranks); };
    if (const auto enough = enough_ranks(problem, knows_size ? in_file : usual_ranks_per_host, on_this_host))
      return would_fit_on(*enough, "of this host, which share its RAM");
    PlanningProblem with_ram = problem;
    with_ram.limits = {.device = problem.limits.device};
    if (any_strategy_fits(with_ram)) text = "RAM is what is short, and more ranks on this host would only share it. ";
  }
  const int64_t per_host = knows_size ? in_file : available.ranks;
  const auto enough = enough_ranks(problem, most_advised_ranks, [&](int ranks) {
    return limits_when_shared(spec, available, std::min<int64_t>(ranks, per_host));
  });
  if (!enough)
    return text + "More ranks would not help. Use shorter sequences or a smaller model, or leave more to the planner.";
  return text + would_fit_on(*enough, limits_host ? fmt::format("in {} such hosts", divide_up(enough->ranks, per_host))
                                                  : "with as much memory each");
}

// Suggests a disk or state in bf16. Unlike LoRA, they barely change what the model learns.
std::string advice_on_state(const RunSpec& spec, const PlanningProblem& problem) {
  std::string text;
  PlanningProblem with_disk = problem;
  with_disk.search_space.disk = true;
  if (!problem.search_space.disk && any_strategy_fits(with_disk)) {
    text += fmt::format("\nIt would fit here with a disk: --set {}nvme_path=FOLDER{}",
                        "zero_optimization.offload_optimizer.", spec.search_space ? "" : ", and then ask again");
  }
  Strategy smaller = problem.job.strategy;
  if (spec.mode != Mode::train || spec.has_own_optimizer() || smaller.precision.moment_type == DType::bf16) return text;
  smaller.precision.master_type = smaller.precision.moment_type = DType::bf16;
  const Job job(problem.job.model, smaller, problem.job);
  if (!any_strategy_fits({job, problem.search_space, problem.limits, problem.deployment, problem.workspace_bytes}))
    return text;
  return text +
         "\nState in bf16 would fit here: --set bf16.bf16_master_weights_and_grads=true --set "
         "bf16.bf16_optimizer_states=true\nThat rounds each update stochastically, so it changes the result a little.";
}

bool fits_when_tuned(const RunSpec& spec, const PlanningProblem& problem, const Tuning& tuning) {
  const Model model = tuned(spec.model.description.model, tuning);
  const Job job(model, problem.job.strategy, problem.job);
  return any_strategy_fits({job, problem.search_space, problem.limits, problem.deployment, problem.workspace_bytes});
}

std::string advice_on_tuning(const RunSpec& spec, const PlanningProblem& problem) {
  const OpenModel& model = spec.model;
  const Model& plain = model.description.model;
  if (spec.mode != Mode::train || spec.command == Command::session || projections_of(plain).empty()) return "";
  if (model.tuning.adapter) {
    if (!model.tuning.quantized.empty()) return "";
    if (!fits_when_tuned(spec, problem, with_nf4(model.tuning, plain))) return "\nQLoRA would not fit either.";
    return "\nQLoRA would fit here: --set quantization=nf4\nThat rounds the frozen weights to 4 bits, so it changes "
           "what is learnt.";
  }
  const Tuning lora = usual_lora(model.description, advised_rank);
  const std::string keys =
      fmt::format("--set lora.r={}{}", advised_rank, model.tuning.freeze.empty() ? "" : " --set freeze=null");
  if (fits_when_tuned(spec, problem, lora)) {
    return fmt::format(
        "\nLoRA would fit here: {}\nThat trains only small adapters on frozen weights, so it changes what is learnt.",
        keys);
  }
  if (!fits_when_tuned(spec, problem, with_nf4(lora, plain))) return "\nNeither LoRA nor QLoRA would fit here.";
  return fmt::format(
      "\nLoRA would not fit here, but QLoRA would: {} --set quantization=nf4\nThat trains only small adapters on "
      "frozen weights of 4 bits, so it changes what is learnt.",
      keys);
}

}  // namespace

std::string describe_shortfall(const RunSpec& spec, const AvailableMemory& available, const PlanningProblem& problem) {
  const Choice nearest = nearest_strategy(problem);
  std::vector<std::string> limits;
  const auto name = [&](const char* what, std::optional<int64_t> limit) {
    if (limit) limits.push_back(fmt::format("{} {}", format_bytes(*limit), what));
  };
  name("on the device", problem.limits.device);
  name("on the host", problem.limits.host);
  name("for both arenas", problem.limits.both);
  name("on the disk", problem.limits.disk);
  return fmt::format(
      "no strategy fits on {}, with {} for each. The nearest is {} over, with {}:\n  {}\n{}{}{}{}",
      counted(problem.job.ranks, "rank"), listed(limits, "and"), format_bytes(problem.limits.excess(nearest.memory)),
      arena_sizes(nearest.memory), describe_choice(nearest.strategy),
      available.host_is_assumed ? describe_planned_host(available) + "\n" : "",
      advice_on_ranks(spec, available, problem), advice_on_state(spec, problem), advice_on_tuning(spec, problem));
}

}  // namespace shardwise
