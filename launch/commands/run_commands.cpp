// `shardwise train`, `eval` and `plan`: each makes one call to the library, and shows what comes of it.
#include <fmt/format.h>

#include "launch/commands/commands.h"
#include "launch/output/progress.h"
#include "launch/run/calls.h"

namespace shardwise {

bool train_command(const Configs& configs, const Caller& caller, Communicator& communicator, Console& console) {
  Progress progress(console);
  const TrainingResult result =
      train(read_settings(configs, Command::train, communicator), caller, progress.observer(), communicator);
  if (result.ending != TrainingResult::Ending::stopped) return true;
  console.line(fmt::format("Stopped on a signal after step {}, with nothing lost. The same command goes on from there.",
                           result.step));
  return false;
}

void eval_command(const Configs& configs, const Caller& caller, Communicator& communicator, Console& console) {
  Progress progress(console);
  evaluate(read_settings(configs, Command::eval, communicator), caller, progress.observer(), communicator);
}

void plan_command(const PlanCommandOptions& options, const Caller& caller, int cores, Console& console) {
  if (options.hardware.size() > 1 || options.ranks.size() > 1 || options.tokens || !options.prices.empty())
    return rental_command(options, caller, cores, console);
  const Settings settings = read_settings(options.configs, Command::plan, *make_single_rank_communicator());
  PlanOptions one = options.plan;
  one.ranks = options.ranks.front();
  one.hardware = options.hardware.empty() ? "" : options.hardware.front();
  const PlanResult result = plan(settings, caller, one, cores);
  console.line(options.json ? result.json : result.report);
  if (!options.json) std::ranges::for_each(result.warnings, std::bind_front(&Console::warning, &console));
  console.check_written();
}

}  // namespace shardwise
