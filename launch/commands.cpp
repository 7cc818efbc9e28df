#include "launch/commands.h"

#include <chrono>
#include <functional>

#include "data/order.h"
#include "launch/memory_check.h"
#include "launch/progress.h"
#include "launch/report.h"
#include "launch/run_folder.h"
#include "launch/runner.h"
#include "launch/selftest.h"
#include "runtime/cpu/cores.h"
#include "runtime/error.h"
#include "runtime/text.h"

namespace shardwise {
namespace {

void train_command(const Request& request, Communicator& communicator, Console& console) {
  std::unique_ptr<SampleOrder> order;  // outlives the runner, whose streams read it
  Runner runner(request, communicator, console);
  const Setup& setup = runner.setup();
  order = std::make_unique<SampleOrder>(*setup.data.train, setup.run_samples.value_or(0),
                                        setup.data.shuffle ? std::optional(setup.training.seed) : std::nullopt);
  runner.check(order.get());

  std::unique_ptr<RunFolder> folder;
  together(communicator, [&] {
    if (communicator.rank() == 0)
      folder = std::make_unique<RunFolder>(setup.output_dir, setup.settings.resolved(), setup.may_resume);
  });
  if (largest_over_ranks(communicator, folder && folder->finished() ? 1 : 0) > 0) {
    return console.line(
        fmt::format("This run is already finished in {}, so nothing was trained. To train anew, set "
                    "another output_dir.",
                    setup.output_dir.string()));
  }
  Engine& engine = runner.start();
  together(communicator, [&] {
    if (const std::optional<Path> aside = folder ? folder->begin() : std::nullopt) {
      console.warning(fmt::format(
          "an earlier run here did not finish. Its files are now in {}, and this one starts afresh.", aside->string()));
    }
  });

  Progress progress(console, divide_up(order->count(), setup.job->batch_size()), setup.logging_steps);
  Observer observer;
  observer.on_step = [&](const StepReport& report) {
    if (folder) folder->log_step(report, setup.job->strategy.type == DType::fp16);
    progress.step(report);
  };
  observer.on_evaluation = [&](int64_t step, double loss) {
    if (folder) folder->log_evaluation(step, loss);
    progress.evaluation(step, loss);
  };
  observer.while_evaluating = std::bind_front(&Progress::evaluating, &progress);
  const TrainingTotals totals = train(engine, *order, setup.data.eval.get(), setup.training, observer);
  progress.finish();

  if (folder) {
    folder->write_final([&](const Path& partial) { runner.save(&partial); });
  } else {
    runner.save(nullptr);
  }
  const Json summary = runner.summary(totals.traffic, totals.steps, totals.tokens_per_second);
  if (folder) folder->write_summary(summary);
  if (totals.updates == 0)
    console.warning("every step was skipped, so the weights are those that the run started with.");
  console.line(
      fmt::format("Trained {}{} at {} tokens/s, in {} a rank. The model is in {}.", counted(totals.steps, "step"),
                  totals.updates < totals.steps ? fmt::format(" ({} skipped)", totals.steps - totals.updates) : "",
                  format_count(std::llround(totals.tokens_per_second)),
                  format_bytes(summary["measured"]["peak_rss_bytes"]), (setup.output_dir / "final").string()));
}

void eval_command(const Request& request, Communicator& communicator, Console& console) {
  Runner runner(request, communicator, console);
  const Setup& setup = runner.setup();
  runner.check(nullptr);
  together(communicator, [&] {
    if (communicator.rank() == 0) prepare_output_dir(setup.output_dir);
  });
  Engine& engine = runner.start();

  Progress progress(console, /*steps=*/0, setup.logging_steps);
  const auto start = std::chrono::steady_clock::now();
  const Outcome outcome = engine.evaluate(*setup.data.eval, std::bind_front(&Progress::evaluating, &progress));
  progress.finish();
  const std::chrono::duration<double> took = std::chrono::steady_clock::now() - start;
  Json result = runner.summary(outcome.traffic, 1, static_cast<double>(outcome.tokens) / took.count());
  result["eval_loss"] = outcome.loss;
  const Path path = setup.output_dir / "eval.json";
  if (communicator.rank() == 0) write_json(path, result);
  console.line(fmt::format("eval loss {:.6f} over {}, written to {}", outcome.loss, counted(outcome.targets, "target"),
                           path.string()));
}

void plan_command(const Request& request, int cores, Console& console) {
  // Rank 0 is the largest: it alone stages what is saved.
  const Setup setup(request, 0, request.planned_ranks, std::max(1, cores / request.planned_ranks));
  const Forecast planned = forecast(*setup.job);
  check_memory(setup, planned.memory, {});
  if (request.json) return console.line(plan_json(setup, planned).dump(2, ' ', false, Json::error_handler_t::replace));
  console.line(fmt::format("{}\n{:<10} {}\n\n{}", describe_setup(setup), "traffic",
                           describe_traffic(*setup.job, planned.traffic), memory_table(planned.memory)));
}

// Under a launcher, rank 0 does the work with the cores of all ranks on its host.
void alone(Communicator& communicator, const std::function<void(int cores)>& work) {
  const int cores = share_cores(communicator).threads * static_cast<int>(communicator.neighbours().size());
  together(communicator, [&] {
    if (communicator.rank() == 0) work(cores);
  });
}

}  // namespace

void run_command(const Request& request, Communicator& communicator, Console& console) {
  switch (request.command) {
    case Command::train: return train_command(request, communicator, console);
    case Command::eval: return eval_command(request, communicator, console);
    case Command::plan: return alone(communicator, [&](int cores) { plan_command(request, cores, console); });
    case Command::tokenize:
      return alone(communicator, [&](int cores) { tokenize_command(request.tokenize, cores, console); });
    case Command::generate: return alone(communicator, [&](int cores) { generate_command(request.generate, cores); });
    case Command::selftest: return selftest_command(request, communicator, console);
  }
}

}  // namespace shardwise
