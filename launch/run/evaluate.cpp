// `shardwise eval`: a model's loss on data.eval, and whatever its task makes of the predictions.
#include <chrono>

#include "launch/commands/commands.h"
#include "launch/output/progress.h"
#include "launch/run/active_run.h"
#include "launch/run/run_folder.h"
#include "runtime/io/text.h"

namespace shardwise {

void eval_command(const Request& request, Communicator& communicator, Console& console) {
  PreparedRun prepared = prepare_run(request, communicator, console);
  const RunSpec spec = make_run_spec(prepared.settled);
  const Path& folder = spec.stated.output.folder;
  fail_together(communicator, [&] {
    if (communicator.rank() == 0) prepare_output_dir(folder);
  });
  const ActiveRun run(prepared, spec, /*checkpoint=*/nullptr, communicator, console);

  const Samples& rows = *spec.stated.data.eval;
  const Predictions predictions =
      predictions_for(spec.stated.settings, spec.stated.model.description, request.workload, rows);
  Progress progress(console);
  const auto start = std::chrono::steady_clock::now();
  const Outcome outcome = run.engine().evaluate(rows, std::bind_front(&Progress::evaluating, &progress),
                                                predictions.sink, {}, spec.stated.data.eval_ends);
  progress.finish();
  const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;

  Json result = run.summary(outcome.traffic, 1, static_cast<double>(outcome.tokens) / took.count());
  const Metrics losses = evaluation_metrics(spec.job.model, outcome, spec.stated.data.eval_names);
  for (const auto& [name, loss] : losses) result[name] = loss;
  const Path path = folder / "eval.json";
  if (communicator.rank() == 0) write_json(path, result);
  console.line(fmt::format("eval loss {:.6f} over {}, written to {}", outcome.loss, counted(outcome.targets, "target"),
                           path.string()));
  for (const auto& [name, loss] : std::span(losses).subspan(1)) console.line(fmt::format("{} {:.6f}", name, loss));
  if (predictions.write) console.line(predictions.write(folder, communicator));
}

}  // namespace shardwise
