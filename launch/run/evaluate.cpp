// Measures a model's loss on data.eval, and writes whatever its objective makes of the predictions.
#include <chrono>

#include "launch/run/calls.h"
#include "launch/run/run.h"
#include "launch/run/run_folder.h"
#include "runtime/io/text.h"

namespace shardwise {

EvaluationResult evaluate(const Settings& settings, const Caller& caller, const Observer& observer,
                          Communicator& communicator) {
  const Reporter reporter(observer, communicator);
  Run run(settings, {Command::eval, caller}, communicator, reporter);
  const RunSpec& spec = run.spec();
  fail_together(communicator, [&] {
    if (communicator.rank() == 0) prepare_output_dir(spec.output.folder);
  });
  run.start();

  const Samples& rows = run.evaluation_set();
  const Predictions predictions = predictions_for(spec.settings, spec.model.description, caller.workload, rows);
  const auto start = std::chrono::steady_clock::now();
  const Outcome outcome = run.engine().evaluate(rows, std::bind_front(&Reporter::evaluating, &reporter),
                                                predictions.sink, {}, spec.data.eval_ends);
  const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
  reporter.end_of_work();

  Json summary = run.summary(outcome.traffic, 1, static_cast<double>(outcome.tokens) / took.count());
  const Metrics metrics = evaluation_metrics(spec.job->model, outcome, spec.data.eval_names);
  for (const auto& [name, value] : metrics) summary[name] = value;
  const Path path = spec.output.folder / "eval.json";
  fail_together(communicator, [&] {
    if (communicator.rank() == 0) write_json(path, summary);
  });
  reporter.message(fmt::format("eval loss {:.6f} over {}, written to {}", outcome.loss,
                               counted(outcome.targets, spec.data.rows_per_sample > 1 ? "pair" : "target"),
                               path.string()));
  for (const auto& [name, value] : std::span(metrics).subspan(1))
    reporter.message(fmt::format("{} {:.6f}", name, value));
  if (predictions.write) reporter.message(predictions.write(spec.output.folder, communicator));
  reporter.failure()->throw_together(communicator);
  return {metrics, outcome.targets};
}

}  // namespace shardwise
