// `shardwise train`: trains to the end of the run, or to a request to stop, and writes final/.
#include <cmath>

#include "launch/commands/commands.h"
#include "launch/output/progress.h"
#include "launch/run/active_run.h"
#include "launch/run/identity.h"
#include "launch/run/resume.h"
#include "launch/run/stop_signals.h"
#include "launch/spec/report.h"
#include "runtime/io/text.h"
#include "sharding/training/checkpoint_writer.h"

namespace shardwise {
namespace {

// Every rank writes its own part of a checkpoint, so all must see the folder that rank 0 does.
bool can_save(const OutputOptions& output, Communicator& communicator, Console& console) {
  std::unique_ptr<NewFile> probe;
  fail_together(communicator, [&] {
    if (communicator.rank() == 0) probe = std::make_unique<NewFile>(output.folder / ".probe");
  });
  const std::string name = broadcast_text(communicator, probe ? probe->file().path().filename().string() : "");
  std::error_code ignored;
  const int64_t blind = all_reduce_max(communicator, exists(output.folder / name, ignored) ? 0 : communicator.rank());
  if (blind == 0) return true;
  const std::string reason = fmt::format(
      "rank {} does not see rank 0's output_dir, so no checkpoint can be saved. Put it on a shared file system.",
      blind);
  if (output.saving.was_asked_for) throw SharedError(reason, /*bad_input=*/true);
  console.warning(reason + "\nThe run goes on without checkpoints.");
  return false;
}

void warn_of_small_disk(const RunSpec& spec, const RunFolder& folder, Console& console) {
  const SaveOptions& saving = spec.stated.output.saving;
  if (saving.steps == 0 && saving.minutes == 0) return;
  const int64_t each = spec.job.state_shard_bytes() * spec.job.ranks;
  const int64_t saves = saving.minutes > 0 ? INT32_MAX : divide_up(spec.training.steps.value_or(0), saving.steps);
  const int64_t more = std::max<int64_t>(1, std::min(saves, saving.kept + 1) - std::ssize(folder.checkpoints()));
  std::error_code error;
  const auto free = static_cast<int64_t>(space(spec.stated.output.folder, error).available);
  if (error || free / more >= each) return;
  console.warning(
      fmt::format("output_dir has {} free, and needs room for {} more of {} each. See save_total_limit and save_steps.",
                  format_bytes(free), counted(more, "checkpoint"), format_bytes(each)));
}

// Readies the folder, and says what became of the files in it. Returns whether the step that the run goes on from has
// been evaluated.
bool open_log(RunFolder& folder, const RunSpec& spec, const ResumePoint& point, Console& console) {
  const TrainingState& state = spec.start;
  const RunFolder::Start start =
      folder.begin(spec.config.resolved(), point.continues_folder ? std::optional(state.step) : std::nullopt);
  if (point.checkpoint) {
    console.line(report_row(
        "resuming", fmt::format("from {}, after step {} of {}, at a learning rate of {:g}",
                                point.checkpoint->folder().string(), state.step, spec.training.steps.value_or(0),
                                spec.training.settings.schedule.rate(state.updates + 1))));
  }
  if (start.aside && point.continues_folder) {
    console.line(report_row("", "what this run would replace is now in " + start.aside->string()));
  } else if (start.aside) {
    console.warning(fmt::format("an earlier run here did not finish, and left no checkpoint. Its files are now in {}.",
                                start.aside->string()));
  }
  warn_of_small_disk(spec, folder, console);
  // A run that begins at another run's checkpoint does not open its new log with that run's evaluation.
  return start.evaluated || (point.checkpoint && !point.continues_folder && state.step < spec.training.steps);
}

Observer observer_for(const RunSpec& spec, RunFolder* folder, Monitors& monitors, Progress& progress) {
  const bool with_loss_scale = spec.job.strategy.type == DType::fp16;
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
                const int64_t step = spec.training.settings.traced_step;
                if (folder != nullptr)
                  write_timeline(folder->place() / fmt::format("trace-{}.json", step),
                                 fmt::format("step {} of rank 0, measured", step), plan, spans);
              }};
}

SavePolicy save_policy_for(const ActiveRun& run, const RunSpec& spec, const RunFolder* folder,
                           Communicator& communicator, Progress& progress) {
  const OutputOptions& output = spec.stated.output;
  const auto save = [&, folder](const TrainingState& state) {
    if (folder != nullptr) folder->sync_log();
    const Path place = compute_together(communicator, [&] { return folder != nullptr ? folder->place() : Path(); });
    // A host may have its own name for output_dir, which holds until the folder is moved.
    const std::string moved = broadcast_text(communicator, place == output.folder ? "" : place.string());
    const Path path = checkpoint_path(moved.empty() ? output.folder : Path(moved), state.step);
    // While every gradient is infinite, older checkpoints may be the only sound ones. A dynamic scale overflows by
    // design.
    const bool is_sound = state.skipped_in_a_row == 0 || spec.training.settings.loss_scaling.dynamic;
    const int64_t step = state.step;
    return std::make_unique<CheckpointWriter>(
        path, run.engine(), communicator,
        CheckpointContent{state, std::bind_front(&OpenModel::exported_name, &spec.stated.model), notes_of(spec),
                          std::bind_front(&ActiveRun::describe_model_in, &run)},
        CheckpointHooks{.locate = [=] { return checkpoint_path(folder->place(), step); },
                        .when_safe = [=, &output] { is_sound ? folder->prune(output.saving.kept) : void(); },
                        .when_agreed = [=, &progress] { progress.saved(step, path); }});
  };
  return {.save = save,
          .save_steps = output.saving.steps,
          .save_minutes = output.saving.minutes,
          .stop_requested = stop_was_requested};
}

void write_final(const ActiveRun& run, const RunSpec& spec, const RunFolder* folder, const TrainingTotals& totals,
                 Console& console) {
  Json summary;
  const auto fill = [&](const Path* partial) {
    run.save(partial);
    summary = run.summary(totals.traffic, std::max<int64_t>(1, totals.steps), totals.tokens_per_second);
    summary["measured"]["save_pause_s"] = totals.save_seconds;
    summary[identity_in_summary] = identity_of(spec);
    return summary;
  };
  if (folder == nullptr) return void(fill(nullptr));
  folder->write_final([&](const Path& partial) { return fill(&partial); });
  if (totals.reached.updates == 0)
    console.warning("every step was skipped, so the weights are those that the run started with.");
  const std::string place = fmt::format("The {} is in {}.", spec.stated.model.tuning.adapter ? "adapter" : "model",
                                        (folder->place() / "final").string());
  if (totals.steps == 0) return console.line("No step was left to train. " + place);
  console.line(
      fmt::format("Trained {}{} at {} tokens/s, in {} a rank. {}", counted(totals.steps, "step"),
                  totals.updates < totals.steps ? fmt::format(" ({} skipped)", totals.steps - totals.updates) : "",
                  format_count(std::llround(totals.tokens_per_second)),
                  format_bytes(summary["measured"]["peak_rss_bytes"]), place));
}

}  // namespace

Ending train_command(const Request& request, Communicator& communicator, Console& console) {
  PreparedRun prepared = prepare_run(request, communicator, console);
  const OutputOptions& output = prepared.stated->output;
  std::unique_ptr<RunFolder> folder;
  fail_together(communicator, [&] {
    if (communicator.rank() == 0) folder = std::make_unique<RunFolder>(output.folder, output.resuming.allowed);
  });
  const bool saves = can_save(output, communicator, console);
  const ResumePoint point = find_resume_point(prepared.settled, folder.get(), communicator, console);
  if (point.finished) {
    console.line(fmt::format(
        "This run is already finished in {}, so nothing was trained. {} train anew, set another output_dir.",
        output.folder.string(),
        point.continues_folder ? "To go on, raise max_steps; to" : "It left no checkpoint to go on from. To"));
    return Ending::done;
  }

  const RunSpec spec = make_run_spec(prepared.settled, point.state());
  // The engine's streams read the samples, so those must outlive it.
  const std::unique_ptr<const Samples> samples = training_order(spec.stated, spec.training);
  const ActiveRun run(prepared, spec, point.checkpoint ? &*point.checkpoint : nullptr, communicator, console);
  if (saves) {
    catch_stop_signals();
    console.line(report_row("to stop", how_to_stop()));
  }
  bool evaluated = false;
  fail_together(communicator, [&] { evaluated = folder && open_log(*folder, spec, point, console); });

  Progress progress(console, spec.training.steps.value_or(0), output.logging_steps);
  SavePolicy policy = saves ? save_policy_for(run, spec, folder.get(), communicator, progress) : SavePolicy{};
  policy.start = spec.start;
  policy.start_is_evaluated = all_reduce_max(communicator, evaluated ? 1 : 0) > 0;
  Monitors monitors(folder ? output.monitors : MonitorFolders{}, output.folder, spec.start.samples, console);
  const TrainingTotals totals = train(run.engine(), *samples, spec.stated.data.eval.get(), spec.training.settings,
                                      observer_for(spec, folder.get(), monitors, progress), policy);
  progress.finish();
  if (totals.stopped) {
    console.line(
        fmt::format("Stopped on a signal after step {}, with nothing lost. The same command goes on from there.",
                    totals.reached.step));
    return Ending::stopped;
  }
  write_final(run, spec, folder.get(), totals, console);
  return Ending::done;
}

}  // namespace shardwise
