#include "launch/commands/train.h"

#include <cmath>

#include "data/order.h"
#include "launch/output/progress.h"
#include "launch/run/resume.h"
#include "launch/run/stop_signals.h"
#include "runtime/io/text.h"

namespace shardwise {
namespace {

// Every rank writes its own part of a checkpoint, so all must see the folder that rank 0 does.
bool can_save(const RunSpec& spec, Communicator& communicator, Console& console) {
  std::unique_ptr<NewFile> probe;
  fail_together(communicator, [&] {
    if (communicator.rank() == 0) probe = std::make_unique<NewFile>(spec.output_dir / ".probe");
  });
  const std::string name = broadcast_text(communicator, probe ? probe->file().path().filename().string() : "");
  std::error_code ignored;
  const int64_t blind = all_reduce_max(communicator, exists(spec.output_dir / name, ignored) ? 0 : communicator.rank());
  if (blind == 0) return true;
  const std::string reason = fmt::format(
      "rank {} does not see rank 0's output_dir, so no checkpoint can be saved. Put it on a shared file system.",
      blind);
  if (spec.saving.was_asked_for) throw SharedError(reason, /*bad_input=*/true);
  console.warning(reason + "\nThe run goes on without checkpoints.");
  return false;
}

void warn_of_small_disk(const RunSpec& spec, const RunFolder& folder, Console& console) {
  if (spec.saving.steps == 0 && spec.saving.minutes == 0) return;
  const int64_t each = spec.description.model.parameter_count() * state_kinds * size_of(DType::fp32);
  const int64_t saves = spec.saving.minutes > 0 ? INT32_MAX : divide_up(spec.steps.value_or(0), spec.saving.steps);
  const int64_t more = std::max<int64_t>(1, std::min(saves, spec.saving.kept + 1) - std::ssize(folder.checkpoints()));
  std::error_code error;
  const auto free = static_cast<int64_t>(space(spec.output_dir, error).available);
  if (error || free / more >= each) return;
  console.warning(
      fmt::format("output_dir has {} free, and needs room for {} more of {} each. See save_total_limit and save_steps.",
                  format_bytes(free), counted(more, "checkpoint"), format_bytes(each)));
}

// Readies the folder, and says what became of what was in it. True if the step that the run goes on from has been
// evaluated.
bool open_log(RunFolder& folder, const RunSpec& spec, const ResumePoint& point, Console& console) {
  const TrainingState state = point.checkpoint ? point.checkpoint->state() : TrainingState{};
  const RunFolder::Start start =
      folder.begin(spec.config.resolved(), point.continues_folder ? std::optional(state.step) : std::nullopt);
  if (point.checkpoint) {
    console.line(fmt::format("{:<10} from {}, after step {} of {}, at a rate of {:g}", "resuming",
                             point.checkpoint->folder().string(), state.step, spec.steps.value_or(0),
                             spec.training.schedule.rate(state.updates + 1)));
  }
  if (start.aside && point.continues_folder) {
    console.line(fmt::format("{:<10} what this run would replace is now in {}", "", start.aside->string()));
  } else if (start.aside) {
    console.warning(fmt::format("an earlier run here did not finish, and left no checkpoint. Its files are now in {}.",
                                start.aside->string()));
  }
  warn_of_small_disk(spec, folder, console);
  // In a new log, an evaluation that another run's step was due would stand alone.
  return start.evaluated || (point.checkpoint && !point.continues_folder && state.step < spec.steps);
}

Observer observer_for(const RunSpec& spec, RunFolder* folder, Monitors& monitors, Progress& progress) {
  const bool with_loss_scale = spec.job->strategy.type == DType::fp16;
  return {.on_step =
              [=, &monitors, &progress](const StepReport& report) {
                if (folder != nullptr) folder->log_step(report, with_loss_scale);
                monitors.log_step(report, with_loss_scale);
                progress.step(report);
              },
          .on_evaluation =
              [=, &monitors, &progress](int64_t step, double loss) {
                if (folder != nullptr) folder->log_evaluation(step, loss);
                monitors.log_evaluation(loss);
                progress.evaluation(step, loss);
              },
          .while_evaluating = std::bind_front(&Progress::evaluating, &progress),
          .on_timeline =
              [=, &spec](const Plan& plan, const std::vector<Span>& spans) {
                const int64_t step = spec.training.traced_step;
                if (folder != nullptr)
                  write_timeline(spec.output_dir / fmt::format("trace-{}.json", step),
                                 fmt::format("step {} of rank 0, measured", step), plan, spans);
              }};
}

void write_final(ActiveRun& active, const RunFolder* folder, const TrainingTotals& totals, Console& console) {
  Json summary;
  const auto fill = [&](const Path* partial) {
    active.save(partial);
    return summary = active.summary(totals.traffic, std::max<int64_t>(1, totals.steps), totals.tokens_per_second);
  };
  if (folder == nullptr) return void(fill(nullptr));
  folder->write_final([&](const Path& partial) { return fill(&partial); });
  if (totals.reached.updates == 0)
    console.warning("every step was skipped, so the weights are those that the run started with.");
  const std::string place = fmt::format("The model is in {}.", (active.spec().output_dir / "final").string());
  if (totals.steps == 0) return console.line("No step was left to train. " + place);
  console.line(
      fmt::format("Trained {}{} at {} tokens/s, in {} a rank. {}", counted(totals.steps, "step"),
                  totals.updates < totals.steps ? fmt::format(" ({} skipped)", totals.steps - totals.updates) : "",
                  format_count(std::llround(totals.tokens_per_second)),
                  format_bytes(summary["measured"]["peak_rss_bytes"]), place));
}

}  // namespace

Ending train_command(const Request& request, Communicator& communicator, Console& console) {
  std::unique_ptr<SampleOrder> order;  // outlives the runner, whose streams read it
  ActiveRun active(request, communicator, console);
  const RunSpec& spec = active.spec();
  const auto make_order = [&] {
    order = std::make_unique<SampleOrder>(*spec.data.train, spec.run_samples.value_or(0),
                                          spec.data.shuffle ? std::optional(spec.training.seed) : std::nullopt);
    return order.get();
  };
  active.check(make_order());

  std::unique_ptr<RunFolder> folder;
  fail_together(communicator, [&] {
    if (communicator.rank() == 0) folder = std::make_unique<RunFolder>(spec.output_dir, spec.may_resume);
  });
  const bool saves = can_save(spec, communicator, console);
  const ResumePoint point = find_resume_point(active, folder.get(), communicator, console);
  if (point.finished) {
    console.line(
        fmt::format("This run is already finished in {}, so nothing was trained. To go on, raise max_steps; to "
                    "train anew, set another output_dir.",
                    spec.output_dir.string()));
    return Ending::done;
  }
  Engine& engine = active.start(point.checkpoint ? &*point.checkpoint : nullptr);
  if (saves) catch_stop_signals();
  SavePolicy policy{.start = point.checkpoint ? point.checkpoint->state() : TrainingState{}};
  bool evaluated = false;
  fail_together(communicator, [&] { evaluated = folder && open_log(*folder, spec, point, console); });
  policy.start_is_evaluated = all_reduce_max(communicator, evaluated ? 1 : 0) > 0;

  Progress progress(console, spec.steps.value_or(0), spec.logging_steps);
  if (saves) {
    policy.save_steps = spec.saving.steps;
    policy.save_minutes = spec.saving.minutes;
    policy.stop_requested = stop_was_requested;
    policy.save = [&](const TrainingState& state) {
      if (folder) folder->sync_log();
      const Path path = checkpoint_path(spec.output_dir, state.step);
      write_checkpoint(path, engine, communicator,
                       {state, active.exported_parameters(), notes_of(spec, point.identity),
                        std::bind_front(&ActiveRun::describe_model_in, &active)});
      if (folder) folder->prune(spec.saving.kept);
      progress.saved(state.step, path);
    };
  }
  Monitors monitors(folder ? spec.monitors : MonitorFolders{}, policy.start.samples, console);
  const Observer observer = observer_for(spec, folder.get(), monitors, progress);
  const TrainingTotals totals = train(engine, *make_order(), spec.data.eval.get(), spec.training, observer, policy);
  progress.finish();
  if (totals.stopped) {
    console.line(
        fmt::format("Stopped on a signal after step {}, with nothing lost. The same command goes on from there.",
                    totals.reached.step));
    return Ending::stopped;
  }
  write_final(active, folder.get(), totals, console);
  return Ending::done;
}

}  // namespace shardwise
