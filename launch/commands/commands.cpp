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
  ActiveRun active(request, communicator, console);
  const RunSpec& spec = active.spec();
  active.check(nullptr);
  fail_together(communicator, [&] {
    if (communicator.rank() == 0) prepare_output_dir(spec.output_dir);
  });
  Engine& engine = active.start();

  Progress progress(console, /*steps=*/0, spec.logging_steps);
  // Shared with the streams, which may outlast a failure here.
  const auto spans = std::make_shared<Spans>(*spec.data.eval, spec.data.longest_answer);
  PredictionSink sink = request.workload != nullptr ? request.workload->on_prediction : nullptr;
  if (spec.description.finds_answers()) sink = std::bind_front(&Spans::add, spans);
  const auto start = std::chrono::steady_clock::now();
  const Outcome outcome = engine.evaluate(*spec.data.eval, std::bind_front(&Progress::evaluating, &progress), sink);
  progress.finish();
  const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
  Json result = active.summary(outcome.traffic, 1, static_cast<double>(outcome.tokens) / took.count());
  result["eval_loss"] = outcome.loss;
  const Path path = spec.output_dir / "eval.json";
  if (communicator.rank() == 0) write_json(path, result);
  console.line(fmt::format("eval loss {:.6f} over {}, written to {}", outcome.loss, counted(outcome.targets, "target"),
                           path.string()));
  if (!spec.description.finds_answers()) return;
  spans->write(spec.output_dir / "spans.jsonl", communicator);
  console.line(fmt::format("Each row's best span is in {}.", (spec.output_dir / "spans.jsonl").string()));
}

void plan_command(const Request& request, int cores, Console& console) {
  if (!request.trace.empty()) check_output_file("--trace", request.trace);
  // Rank 0 is the largest: it alone stages what is saved.
  RunSpec spec(request, 0, request.planned_ranks, cores);
  const AvailableMemory available = planned_memory(spec);
  settle_strategy(spec, available, *make_single_rank_communicator());
  const Forecast planned = forecast(*spec.job);
  check_memory(spec, planned.memory, available);
  if (!request.trace.empty()) {
    const Plan plan = request.plans_evaluation ? evaluation_plan(*spec.job) : training_plan(*spec.job);
    write_timeline(request.trace, "predicted for " + spec.figures.name, plan, simulate(plan, spec.deployment()).spans);
  }
  if (request.json) return console.line(json_text(plan_json(spec, planned), /*indent=*/2));
  console.line(fmt::format("{}\n{:<10} {}\n\n{}", describe_setup(spec), "traffic",
                           describe_traffic(*spec.job, planned.traffic), memory_table(planned.memory)));
}

// Under a launcher, rank 0 does the work with the cores of all ranks on its host.
void alone(Communicator& communicator, const std::function<void(int cores)>& work) {
  const int cores = share_cores(communicator).host_cores;
  fail_together(communicator, [&] {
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
