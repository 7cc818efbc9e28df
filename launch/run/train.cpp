// `shardwise train`: trains to the end of the run, or to a request to stop, and writes final/.
#include <cmath>

#include "launch/commands/commands.h"
#include "launch/output/progress.h"
#include "launch/run/active_run.h"
#include "launch/run/best_checkpoint.h"
#include "launch/run/identity.h"
#include "launch/run/resume.h"
#include "launch/run/stop_signals.h"
#include "launch/spec/report.h"
#include "runtime/io/text.h"
#include "sharding/training/checkpoint_writer.h"

namespace shardwise {
namespace {

// Every rank writes its own part of a checkpoint, so all must see the folder that rank 0 does.
bool can_save(const OutputOptions& output, Communicator& communicator) {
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
  if (!output.saving.is_on) return false;
  throw SharedError(reason + "\nTo train without checkpoints, set save_steps to 0, and no other key that saves.",
                    /*bad_input=*/true);
}

void warn_of_small_disk(const RunSpec& spec, const RunFolder& folder, Console& console) {
  const SaveOptions& saving = spec.stated.output.saving;
  if (!saving.is_on) return;
  const int64_t each = spec.job.state_shard_bytes() * spec.job.ranks;
  const int64_t saves = saving.steps > 0 ? divide_up(spec.training.steps.value_or(0), saving.steps)
                                         : std::min<int64_t>(saving.kept + 1, 3);
  const int64_t more = std::max<int64_t>(1, std::min(saves, saving.kept + 1) - std::ssize(folder.checkpoints()));
  std::error_code error;
  const auto free = static_cast<int64_t>(space(spec.stated.output.folder, error).available);
  if (error || free / more >= each) return;
  console.warning(
      fmt::format("output_dir has {} free, and needs room for {} more of {} each. See save_total_limit and save_steps.",
                  format_bytes(free), counted(more, "checkpoint"), format_bytes(each)));
}

// Readies the folder, and says what became of the files in it.
RunFolder::Start open_log(RunFolder& folder, const RunSpec& spec, const ResumePoint& point, Console& console) {
  const TrainingState& state = spec.start;
  RunFolder::Start start =
      folder.begin(spec.resolved.values, point.continues_folder ? std::optional(state.step) : std::nullopt);
  if (const OpenModel& model = spec.stated.model; model.tuning.adapter && model.source.base)
    write_file(folder.place() / base_pointer_name, model.base_note(0).folder);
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
  start.evaluated =
      start.evaluated || (point.checkpoint && !point.continues_folder && state.step < spec.training.steps);
  return start;
}

// A resumed run may repeat the evaluation of the step `already_logged`, to compare it with the best.
LoopHooks observer_for(const RunSpec& spec, RunFolder* folder, Monitors& monitors, Progress& progress,
                       int64_t already_logged) {
  const bool with_loss_scale = spec.job.strategy.precision.type == DType::fp16;
  return {.on_step =
              [=, &spec, &monitors, &progress](const StepReport& report) {
                Metrics more = term_metrics(spec.job.model, report.outcome);
                if (with_loss_scale) more.emplace_back("loss_scale", report.loss_scale);
                if (folder != nullptr) folder->log_step(report, more);
                monitors.log_step(report, more);
                progress.step(report);
              },
          .on_evaluation =
              [=, &spec, &monitors, &progress](int64_t step, const Outcome& outcome) {
                if (step == already_logged) return;
                const Metrics losses = evaluation_metrics(spec.job.model, outcome, spec.stated.data.eval_names);
                if (folder != nullptr) folder->log_evaluation(step, losses);
                monitors.log_evaluation(losses);
                progress.evaluation(step, losses);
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

Path checkpoint_on_this_rank(int64_t step, const OutputOptions& output, const RunFolder* folder,
                             Communicator& communicator) {
  const Path place = compute_together(communicator, [&] { return folder != nullptr ? folder->place() : Path(); });
  // A host may have its own name for output_dir, which holds until the folder is moved.
  const std::string moved = broadcast_text(communicator, place == output.folder ? "" : place.string());
  return checkpoint_path(moved.empty() ? output.folder : Path(moved), step);
}

SavePolicy save_policy_for(const ActiveRun& run, const RunSpec& spec, const RunFolder* folder, BestCheckpoint& best,
                           Communicator& communicator, Progress& progress) {
  const OutputOptions& output = spec.stated.output;
  const auto save = [&, folder](const TrainingState& state) {
    if (folder != nullptr) folder->sync_log();
    const Path path = checkpoint_on_this_rank(state.step, output, folder, communicator);
    // While every gradient is infinite, older checkpoints may be the only sound ones. A dynamic scale overflows by
    // design.
    const bool is_sound = state.skipped_in_a_row == 0 || spec.training.settings.loss_scaling.dynamic;
    const int64_t step = state.step;
    const std::optional<BestRecord> record = best.record();
    const int64_t best_step = record && record->folder.empty() ? record->step : 0;
    return std::make_unique<CheckpointWriter>(
        path, run.engine(), communicator,
        CheckpointContent{state, std::bind_front(&OpenModel::exported_name, &spec.stated.model),
                          notes_of(spec, record).to_json(), std::bind_front(&ActiveRun::describe_model_in, &run)},
        CheckpointHooks{.locate = [=] { return checkpoint_path(folder->place(), step); },
                        .when_safe =
                            [=, &output] {
                              if (is_sound) folder->prune(output.saving.kept, best_step);
                            },
                        .when_agreed = [=, &progress] { progress.saved(step, path); }});
  };
  return {.save = save,
          .save_steps = output.saving.steps,
          .save_minutes = output.saving.minutes,
          .stop_requested = stop_was_requested,
          .by_epoch = output.saving.by_epoch,
          .evaluates_first = spec.training.best.has_value(),
          .is_worth_keeping = [&best](int64_t step, const Outcome& outcome) { return best.consider(step, outcome); }};
}

void write_final(const ActiveRun& run, const RunSpec& spec, const RunFolder* folder, const TrainingTotals& totals,
                 const BestCheckpoint& best, Console& console) {
  Json summary;
  std::string remark;
  const auto fill = [&](const Path* partial) {
    remark = run.save(partial);
    summary = run.summary(totals.traffic, std::max<int64_t>(1, totals.steps), totals.tokens_per_second);
    summary["measured"]["save_pause_s"] = totals.save_seconds;
    add_notes_to_summary(summary, spec, best.record());
    return summary;
  };
  if (folder == nullptr) return void(fill(nullptr));
  folder->write_final([&](const Path& partial) { return fill(&partial); });
  if (!remark.empty()) console.line(remark);
  const std::string place = fmt::format("The {} is in {}.", spec.stated.model.tuning.adapter ? "adapter" : "model",
                                        (folder->place() / "final").string());
  if (totals.steps == 0) return console.line("No step was left to train. " + place);
  console.line(
      fmt::format("Trained {}{} at {} tokens/s{}, in {} a rank. {}", counted(totals.steps, "step"),
                  totals.updates < totals.steps ? fmt::format(" ({} skipped)", totals.steps - totals.updates) : "",
                  format_count(std::llround(totals.tokens_per_second)), describe_mfu(spec, totals.tokens_per_second),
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
  const bool saves = can_save(output, communicator);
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
  const RunFolder::Start start = compute_together(
      communicator, [&] { return folder ? open_log(*folder, spec, point, console) : RunFolder::Start{}; });
  BestCheckpoint best(spec, point.best);
  if (point.trusts_log) best.recall(spec, start.evaluations, communicator);

  Progress progress(console, spec.training.steps.value_or(0), output.logging_steps);
  SavePolicy policy = saves ? save_policy_for(run, spec, folder.get(), best, communicator, progress) : SavePolicy{};
  policy.start = spec.start;
  const bool is_logged = all_reduce_max(communicator, start.evaluated ? 1 : 0) > 0;
  // A run that began at another's checkpoint has no copy of that, and so cannot make it the best.
  const bool must_compare =
      spec.training.best && point.continues_folder && best.record().value_or(BestRecord{}).evaluated != spec.start.step;
  policy.start_is_evaluated = is_logged && !must_compare;
  Monitors monitors(folder ? output.monitors : MonitorFolders{}, output.folder, spec.start.samples, console);
  const TrainingTotals totals = run_training_loop(
      run.engine(), *samples, spec.training.evaluates ? spec.stated.data.eval.get() : nullptr, spec.training.settings,
      observer_for(spec, folder.get(), monitors, progress, is_logged ? spec.start.step : -1), policy);
  progress.finish();
  if (totals.stopped) {
    console.line(
        fmt::format("Stopped on a signal after step {}, with nothing lost. The same command goes on from there.",
                    totals.reached.step));
    return Ending::stopped;
  }
  if (const BestRecord record = best.record().value_or(BestRecord{}); record.step > 0) {
    Path path = checkpoint_on_this_rank(record.step, output, folder.get(), communicator);
    if (!record.folder.empty()) path = checkpoint_path(record.folder, record.step);
    if (point.checkpoint && !point.continues_folder && record.step == spec.start.step)
      path = point.checkpoint->folder();
    const bool becomes_final = spec.training.best.value_or(BestOptions{}).becomes_final;
    if (becomes_final && record.step != totals.reached.step) run.go_back_to(path, console);
    console.line(fmt::format("The lowest evaluation loss, {:.4f}, is that of {}{}.", record.loss, path.string(),
                             becomes_final ? ", whose weights go into final/" : ""));
  }
  write_final(run, spec, folder.get(), totals, best, console);
  return Ending::done;
}

}  // namespace shardwise
