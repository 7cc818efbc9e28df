#include "launch/commands/commands.h"

#include <chrono>
#include <functional>

#include "launch/commands/calibrate.h"
#include "launch/commands/export.h"
#include "launch/commands/selftest.h"
#include "launch/config/schema.h"
#include "launch/output/progress.h"
#include "launch/run/active_run.h"
#include "launch/run/run_folder.h"
#include "launch/spec/auto_strategy.h"
#include "launch/spec/memory_check.h"
#include "launch/spec/report.h"
#include "launch/spec/spans.h"
#include "runtime/cpu/cores.h"
#include "runtime/error.h"
#include "runtime/io/text.h"
#include "sharding/schedule/schedule.h"

namespace shardwise {
namespace {

void eval_command(const Request& request, Communicator& communicator, Console& console) {
  Runner runner(request, communicator, console);
  const Setup& setup = runner.setup();
  runner.check(nullptr);
  together(communicator, [&] {
    if (communicator.rank() == 0) prepare_output_dir(setup.output_dir);
  });
  Engine& engine = runner.start();

  Progress progress(console, /*steps=*/0, setup.logging_steps);
  // Shared with the streams, which may outlast a failure here.
  const auto spans = std::make_shared<Spans>(*setup.data.eval, setup.data.longest_answer);
  PredictionSink sink = request.workload != nullptr ? request.workload->on_prediction : nullptr;
  if (setup.description.finds_answers()) sink = std::bind_front(&Spans::add, spans);
  const auto start = std::chrono::steady_clock::now();
  const Outcome outcome = engine.evaluate(*setup.data.eval, std::bind_front(&Progress::evaluating, &progress), sink);
  progress.finish();
  const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
  Json result = runner.summary(outcome.traffic, 1, static_cast<double>(outcome.tokens) / took.count());
  result["eval_loss"] = outcome.loss;
  const Path path = setup.output_dir / "eval.json";
  if (communicator.rank() == 0) write_json(path, result);
  console.line(fmt::format("eval loss {:.6f} over {}, written to {}", outcome.loss, counted(outcome.targets, "target"),
                           path.string()));
  if (!setup.description.finds_answers()) return;
  spans->write(setup.output_dir / "spans.jsonl", communicator);
  console.line(fmt::format("Each row's best span is in {}.", (setup.output_dir / "spans.jsonl").string()));
}

void plan_command(const Request& request, int cores, Console& console) {
  if (!request.trace.empty()) check_output_file("--trace", request.trace);
  // Rank 0 is the largest: it alone stages what is saved.
  Setup setup(request, 0, request.planned_ranks, cores);
  const Room room = planned_room(setup);
  settle_strategy(setup, room, *make_lone_communicator());
  const Forecast planned = forecast(*setup.job);
  check_memory(setup, planned.memory, room);
  if (!request.trace.empty()) {
    const Plan plan = request.plans_evaluation ? evaluation_plan(*setup.job) : training_plan(*setup.job);
    write_timeline(request.trace, "predicted for " + setup.figures.name, plan,
                   simulate(plan, setup.deployment()).spans);
  }
  if (request.json) return console.line(json_text(plan_json(setup, planned), /*indent=*/2));
  console.line(fmt::format("{}\n{:<10} {}\n\n{}", describe_setup(setup), "traffic",
                           describe_traffic(*setup.job, planned.traffic), memory_table(planned.memory)));
}

// Under a launcher, rank 0 does the work with the cores of all ranks on its host.
void alone(Communicator& communicator, const std::function<void(int cores)>& work) {
  const int cores = share_cores(communicator).host_cores;
  together(communicator, [&] {
    if (communicator.rank() == 0) work(cores);
  });
}

}  // namespace

Ending run_command(const Request& request, Communicator& communicator, Console& console) {
  switch (request.command) {
    case Command::train: return train_command(request, communicator, console);
    case Command::eval: eval_command(request, communicator, console); break;
    case Command::calibrate: calibrate_command(request, communicator, console); break;
    case Command::selftest: selftest_command(request, communicator, console); break;
    case Command::schema: console.line(request.markdown ? key_reference() : config_schema().dump(2)); break;
    case Command::plan: alone(communicator, [&](int cores) { plan_command(request, cores, console); }); break;
    case Command::tokenize:
      alone(communicator, [&](int cores) { tokenize_command(request.tokenize, cores, console); });
      break;
    case Command::generate: alone(communicator, [&](int cores) { generate_command(request.generate, cores); }); break;
    case Command::export_model:
      alone(communicator, [&](int /*cores*/) { export_command(request.checkpoint, request.target, console); });
      break;
  }
  return Ending::done;
}

}  // namespace shardwise
