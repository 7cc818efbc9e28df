// Trains to the end of the run, or to a request to stop, and writes final/.
#include <cmath>

#include "launch/output/trackers.h"
#include "launch/run/best_checkpoint.h"
#include "launch/run/calls.h"
#include "launch/run/final_model.h"
#include "launch/run/identity.h"
#include "launch/run/resume.h"
#include "launch/run/run.h"
#include "launch/run/stop_signals.h"
#include "launch/run/upload.h"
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

void warn_of_small_disk(const RunSpec& spec, const RunFolder& folder, const Reporter& reporter) {
  const SaveOptions& saving = spec.output.saving;
  if (!saving.is_on) return;
  const int64_t each = spec.job->state_shard_bytes() * spec.job->ranks;
  const int64_t saves = saving.steps > 0 ? divide_up(spec.training.steps.value_or(0), saving.steps)
                                         : std::min<int64_t>(saving.kept + 1, 3);
  const int64_t more = std::max<int64_t>(1, std::min(saves, saving.kept + 1) - std::ssize(folder.checkpoints()));
  std::error_code error;
  const auto free = static_cast<int64_t>(space(spec.output.folder, error).available);
  if (error || free / more >= each) return;
  reporter.warning(
      fmt::format("output_dir has {} free, and needs room for {} more of {} each. See save_total_limit and save_steps.",
                  format_bytes(free), counted(more, "checkpoint"), format_bytes(each)));
}

// Readies the folder, and says what became of the files in it.
RunFolder::Start open_log(RunFolder& folder, const RunSpec& spec, const ResumePoint& point, const Reporter& reporter) {
  const TrainingState& state = spec.start;
  RunFolder::Start start =
      folder.begin(spec.resolved.values, point.continues_folder ? std::optional(state.step) : std::nullopt);
  if (const OpenModel& model = spec.model; model.tuning.adapter && model.source.base)
    write_file(folder.place() / base_pointer_name, model.base_note(0).folder);
  if (point.checkpoint) {
    reporter.message(report_row(
        "resuming", fmt::format("from {}, after step {} of {}, at a learning rate of {:g}",
                                point.checkpoint->folder().string(), state.step, spec.training.steps.value_or(0),
                                spec.training.settings.schedule.rate(state.updates + 1))));
  }
  if (start.aside && point.continues_folder) {
    reporter.message(report_row("", "what this run would replace is now in " + start.aside->string()));
  } else if (start.aside) {
    reporter.warning(fmt::format("an earlier run here did not finish, and left no checkpoint. Its files are now in {}.",
                                 start.aside->string()));
  }
  warn_of_small_disk(spec, folder, reporter);
  // A run that begins at another run's checkpoint does not open its new log with that run's evaluation.
  start.evaluated =
      start.evaluated || (point.checkpoint && !point.continues_folder && state.step < spec.training.steps);
  return start;
}

// Where a run's figures go.
class Logs {
 public:
  // Only rank 0 has a `folder` and `trackers`. A resumed run may repeat the evaluation of the step `already_logged`, to
  // compare it with the best.
  Logs(const RunSpec& spec, RunFolder* folder, Trackers* trackers, const Reporter& reporter, int64_t already_logged)
      : spec_(spec),
        folder_(folder),
        trackers_(trackers),
        reporter_(reporter),
        monitors_(folder != nullptr ? spec.output.monitors : MonitorFolders{}, spec.output.folder, spec.start.samples,
                  reporter),
        already_logged_(already_logged) {}

  LoopHooks hooks() {
    return {.on_step = std::bind_front(&Logs::log_step, this),
            .on_evaluation = std::bind_front(&Logs::log_evaluation, this),
            .while_evaluating = std::bind_front(&Reporter::evaluating, &reporter_),
            .on_timeline = std::bind_front(&Logs::write_trace, this)};
  }

  Metrics latest() const {
    Metrics all = of_step_;
    all.insert(all.end(), of_evaluation_.begin(), of_evaluation_.end());
    return all;
  }

 private:
  void log_step(const StepReport& report) {
    const Outcome& outcome = report.outcome;
    const Metrics terms = term_metrics(spec_.job->model, outcome);
    Metrics more = terms;
    if (spec_.job->strategy.precision.type == DType::fp16) more.emplace_back("loss_scale", report.loss_scale);
    if (folder_ != nullptr) folder_->log_step(report, more);
    monitors_.log_step(report, more);
    if (trackers_ != nullptr) trackers_->report();
    reporter_.tell(&Observer::on_step,
                   StepLog{report.step, outcome.loss, outcome.gradient_norm, report.rate, report.loss_scale,
                           outcome.skipped, outcome.tokens, outcome.targets, report.seconds, terms});
    of_step_ = terms;
    of_step_.emplace(of_step_.begin(), "loss", outcome.loss);
  }

  void log_evaluation(int64_t step, const Outcome& outcome) {
    of_evaluation_ = evaluation_metrics(spec_.job->model, outcome, spec_.data.eval_names);
    if (step == already_logged_) return;
    if (folder_ != nullptr) folder_->log_evaluation(step, of_evaluation_);
    monitors_.log_evaluation(of_evaluation_);
    reporter_.tell(&Observer::on_evaluation, step, of_evaluation_);
  }

  void write_trace(const Plan& plan, const std::vector<Span>& spans) const {
    const int64_t step = spec_.training.settings.traced_step;
    if (folder_ == nullptr) return;
    write_timeline(folder_->place() / fmt::format("trace-{}.json", step),
                   fmt::format("step {} of rank 0, measured", step), plan, spans);
  }

  const RunSpec& spec_;
  RunFolder* folder_;
  Trackers* trackers_;
  const Reporter& reporter_;
  Monitors monitors_;
  int64_t already_logged_;
  Metrics of_step_;
  Metrics of_evaluation_;
};

Path checkpoint_on_this_rank(int64_t step, const OutputOptions& output, const RunFolder* folder,
                             Communicator& communicator) {
  const Path place = compute_together(communicator, [&] { return folder != nullptr ? folder->place() : Path(); });
  // A host may have its own name for output_dir, which holds until the folder is moved.
  const std::string moved = broadcast_text(communicator, place == output.folder ? "" : place.string());
  return checkpoint_path(moved.empty() ? output.folder : Path(moved), step);
}

SavePolicy save_policy_for(const Run& run, const RunFolder* folder, BestCheckpoint& best, Communicator& communicator,
                           const Reporter& reporter) {
  const RunSpec& spec = run.spec();
  const OutputOptions& output = spec.output;
  const auto save = [&, folder](const TrainingState& state) {
    fail_together(communicator, [&] {
      if (folder != nullptr) folder->sync_log();
    });
    const Path path = checkpoint_on_this_rank(state.step, output, folder, communicator);
    // While every gradient is infinite, older checkpoints may be the only sound ones. A dynamic scale overflows by
    // design.
    const bool is_sound = state.skipped_in_a_row == 0 || spec.training.settings.loss_scaling.dynamic;
    const int64_t step = state.step;
    const std::optional<BestRecord> record = best.record();
    const int64_t best_step = record && record->folder.empty() ? record->step : 0;
    return std::make_unique<CheckpointWriter>(
        path, run.engine(), communicator,
        CheckpointContent{state, std::bind_front(&OpenModel::exported_name, &spec.model),
                          notes_of(spec, record).to_json(), std::bind_front(describe_model_in, std::cref(spec))},
        CheckpointHooks{
            .locate = [=] { return checkpoint_path(folder->place(), step); },
            .when_safe =
                [=, &output] {
                  if (is_sound) folder->prune(output.saving.kept, best_step);
                },
            .when_agreed = [=, &reporter] { reporter.tell(&Observer::on_checkpoint, step, path.string()); }});
  };
  return {.save = save,
          .save_steps = output.saving.steps,
          .save_minutes = output.saving.minutes,
          .by_epoch = output.saving.by_epoch,
          .evaluates_first = spec.training.best.has_value(),
          .is_worth_keeping = [&best](int64_t step, const Outcome& outcome) { return best.consider(step, outcome); }};
}

// With load_best_model_at_end, it also loads the best checkpoint's weights.
void report_best(Run& run, const BestRecord& best, const ResumePoint& point, const RunFolder* folder, int64_t last_step,
                 Communicator& communicator, const Reporter& reporter) {
  const RunSpec& spec = run.spec();
  Path path = checkpoint_on_this_rank(best.step, spec.output, folder, communicator);
  if (!best.folder.empty()) path = checkpoint_path(best.folder, best.step);
  if (point.checkpoint && !point.continues_folder && best.step == spec.start.step) path = point.checkpoint->folder();
  const BestOptions options = spec.training.best.value_or(BestOptions{});
  if (options.becomes_final && best.step != last_step) run.go_back_to(path);
  reporter.message(fmt::format("The {} {}, {:.4f}, is that of {}{}.", options.greater_is_better ? "highest" : "lowest",
                               options.metric.ends_with("loss") ? "evaluation loss" : options.metric, best.loss,
                               path.string(), options.becomes_final ? ", whose weights go into final/" : ""));
}

// Returns the folder.
std::string write_final(const Run& run, const RunFolder* folder, const TrainingTotals& totals,
                        const BestCheckpoint& best, Communicator& communicator, const Reporter& reporter) {
  const RunSpec& spec = run.spec();
  std::optional<RunFolder::PartialFinal> partial;
  fail_together(communicator, [&] {
    if (folder != nullptr) partial.emplace(*folder);
  });
  const std::string remark = save_model(spec, run.engine(), partial ? &partial->path() : nullptr, communicator);
  Json summary = run.summary(totals.traffic, std::max<int64_t>(1, totals.steps), totals.tokens_per_second);
  summary["measured"]["save_pause_s"] = totals.save_seconds;
  add_notes_to_summary(summary, spec, best.record());
  std::string final_folder;
  fail_together(communicator, [&] {
    if (!partial) return;
    summary["final"] = folder->last_figures();
    final_folder = partial->publish(summary).string();
  });
  final_folder = broadcast_text(communicator, final_folder);
  if (!remark.empty()) reporter.message(remark);
  const std::string place =
      fmt::format("The {} is in {}.", spec.model.tuning.adapter ? "adapter" : "model", final_folder);
  reporter.message(
      totals.steps == 0
          ? "No step was left to train. " + place
          : fmt::format(
                "Trained {}{} at {} tokens/s{}, in {} a rank. {}", counted(totals.steps, "step"),
                totals.updates < totals.steps ? fmt::format(" ({} skipped)", totals.steps - totals.updates) : "",
                format_count(std::llround(totals.tokens_per_second)), describe_mfu(spec, totals.tokens_per_second),
                format_bytes(summary["measured"]["peak_rss_bytes"]), place));
  return final_folder;
}

// Rank 0's work with trackers and the hub. Every rank makes each call, and the others wait beyond stall_timeout.
class Services {
 public:
  Services(const RunSpec& spec, const RunFolder* folder, bool will_train, Communicator& communicator,
           const Reporter& reporter)
      : spec_(spec), folder_(folder), communicator_(communicator), reporter_(reporter) {
    on_rank_0([&] {
      if (will_train) trackers_ = std::make_unique<Trackers>(spec.output.trackers, reporter);
      if (spec.settings.upload.enabled.value_or(false)) repository_ = prepare_upload(spec.settings);
    });
  }

  // The result may be null.
  Trackers* start_trackers(bool resumes) {
    if (trackers_) trackers_->start(spec_.settings.logging, spec_.output.folder, spec_.resolved.values, resumes);
    return trackers_.get();
  }

  void finish(bool has_final) {
    on_rank_0([&] {
      if (trackers_) trackers_->finish(has_final ? "finished" : "stopped");
      if (!has_final || repository_.empty()) return;
      reporter_.message(fmt::format("It is uploaded to {}.",
                                    upload_model(spec_, repository_, folder_->place() / "final", folder_->summary())));
    });
  }

 private:
  void on_rank_0(const std::function<void()>& work) {
    if (spec_.output.trackers.empty() && !spec_.settings.upload.enabled.value_or(false)) return;
    communicator_.set_timeout(std::chrono::duration<double>::max());
    fail_together(communicator_, [&] {
      if (communicator_.rank() == 0) work();
    });
    communicator_.set_timeout(spec_.platform.stall_timeout);
  }

  const RunSpec& spec_;
  const RunFolder* folder_;
  Communicator& communicator_;
  const Reporter& reporter_;
  std::unique_ptr<Trackers> trackers_;
  std::string repository_;
};

}  // namespace

TrainingResult train(const Settings& settings, const Caller& caller, const Observer& observer,
                     Communicator& communicator) {
  using Ending = TrainingResult::Ending;
  const Reporter reporter(observer, communicator);
  Run run(settings, {Command::train, caller}, communicator, reporter);
  RunSpec& spec = run.spec();
  std::unique_ptr<RunFolder> folder;
  fail_together(communicator, [&] {
    if (communicator.rank() == 0)
      folder = std::make_unique<RunFolder>(spec.output.folder, spec.output.resuming.allowed);
  });
  const bool saves = can_save(spec.output, communicator);
  const ResumePoint point = find_resume_point(spec, folder.get(), communicator, reporter);
  Services services(spec, folder.get(), !point.finished, communicator, reporter);
  if (point.finished) {
    reporter.message(fmt::format(
        "This run is already finished in {}, so nothing was trained. {} train anew, set another output_dir.",
        spec.output.folder.string(),
        point.continues_folder ? "To go on, raise max_steps; to" : "It left no checkpoint to go on from. To"));
    services.finish(/*has_final=*/true);
    reporter.failure()->throw_together(communicator);
    return {Ending::already_finished, spec.training.steps.value_or(0), {}, (spec.output.folder / "final").string()};
  }

  run.start(point.checkpoint ? &*point.checkpoint : nullptr);
  if (saves) {
    catch_stop_signals();
    reporter.message(report_row("to stop", how_to_stop()));
  }
  const RunFolder::Start start = compute_together(
      communicator, [&] { return folder ? open_log(*folder, spec, point, reporter) : RunFolder::Start{}; });
  BestCheckpoint best(spec, point.best);
  if (point.trusts_log) best.recall(start.evaluations, communicator);

  SavePolicy policy = saves ? save_policy_for(run, folder.get(), best, communicator, reporter) : SavePolicy{};
  policy.start = spec.start;
  policy.stop_requested = [asked = observer.should_stop, failure = reporter.failure()] {
    bool should_stop = false;
    if (asked) failure->attempt([&] { should_stop = asked(); });
    return should_stop || stop_was_requested();
  };
  const bool is_logged = all_reduce_max(communicator, start.evaluated ? 1 : 0) > 0;
  // A run that began at another run's checkpoint has no copy of that checkpoint, and so cannot make it the best.
  const bool must_compare =
      spec.training.best && point.continues_folder && best.record().value_or(BestRecord{}).evaluated != spec.start.step;
  policy.start_is_evaluated = is_logged && !must_compare;
  Logs logs(spec, folder.get(), services.start_trackers(point.continues_folder), reporter,
            is_logged ? spec.start.step : -1);
  reporter.tell(&Observer::on_start, spec.training.steps.value_or(0), spec.output.logging_steps);
  const TrainingTotals totals = run_training_loop(run.engine(), run.training_order(spec.training.samples.value_or(0)),
                                                  spec.training.evaluates ? &run.evaluation_set() : nullptr,
                                                  spec.training.settings, logs.hooks(), policy);
  reporter.end_of_work();

  TrainingResult result{totals.stopped ? Ending::stopped : Ending::finished, totals.reached.step, logs.latest()};
  if (!totals.stopped) {
    if (const BestRecord record = best.record().value_or(BestRecord{}); record.step > 0)
      report_best(run, record, point, folder.get(), totals.reached.step, communicator, reporter);
    result.final_folder = write_final(run, folder.get(), totals, best, communicator, reporter);
  }
  services.finish(/*has_final=*/!totals.stopped);
  reporter.failure()->throw_together(communicator);
  return result;
}

}  // namespace shardwise
