#include "launch/run/resume.h"

#include <algorithm>

#include "launch/run/best_checkpoint.h"
#include "launch/run/identity.h"
#include "runtime/io/text.h"

namespace shardwise {
namespace {

// Opens a checkpoint, whose files the ranks verify between them. Returns what is wrong with it, if anything.
std::string open_whole(std::optional<Checkpoint>& checkpoint, const Path& path, Communicator& communicator) {
  std::string damage;
  fail_together(communicator, [&] {
    try {
      checkpoint.emplace(path).verify(communicator.rank(), communicator.ranks());
    } catch (const DamagedCheckpoint& error) {
      damage = error.what();
    }
  });
  damage = first_text(communicator, damage);
  if (!damage.empty()) checkpoint.reset();
  return damage;
}

std::optional<Checkpoint> newest_whole(const OutputOptions& output, const RunFolder* folder, Communicator& communicator,
                                       const Reporter& reporter) {
  const Json steps =
      parse_own_json(broadcast_text(communicator, folder != nullptr ? json_text(folder->checkpoints()) : ""));
  std::optional<Checkpoint> checkpoint;
  for (auto step = steps.rbegin(); step != steps.rend() && !checkpoint; ++step) {
    const std::string damage = open_whole(checkpoint, checkpoint_path(output.folder, *step), communicator);
    if (!damage.empty())
      reporter.warning(fmt::format("checkpoint-{} is damaged, and is passed over: {}", step->dump(), damage));
  }
  if (checkpoint || steps.empty() || output.resuming.from) return checkpoint;
  throw SharedError(
      fmt::format("every checkpoint in {} is damaged. Restore one, or to train anew set another output_dir.",
                  output.folder.string()),
      /*bad_input=*/true);
}

// Returns an indented line for each change.
std::string changes_text(const RunNotes& earlier, const RunSpec& spec) {
  std::string text;
  for (const std::string& line : changes_since(earlier, spec)) text += "\n  " + line;
  return text;
}

// How this run's final/ would differ from the one that is there, apart from the run's length.
std::string changes_to_final(const RunSpec& spec, const RunNotes& finished, const Json& summary) {
  std::string text = finished.recipe.empty() ? "" : changes_text(finished, spec);
  const Path config = spec.output.folder / "final" / (spec.model.tuning.adapter ? base_config_name : "config.json");
  if (spec.output.states_save_type && exists(config) && declared_type(config) != spec.output.save_type)
    text +=
        fmt::format("\n  save_dtype is {}, but was {}", name_of(spec.output.save_type), name_of(declared_type(config)));
  const bool loads_best = *spec.settings.evaluation.load_best_model_at_end;
  if (!summary.empty() && finished.config.value("load_best_model_at_end", false) != loads_best) {
    text += fmt::format("\n  load_best_model_at_end is {}, but was {}", loads_best, !loads_best);
  } else if (loads_best && finished.best && finished.best->measure != best_measure(spec)) {
    text += "\n  the best checkpoint was chosen by another evaluation set or metric";
  }
  return text;
}

// This is rank 0's part of the decision. Returns whether the run is already finished.
bool check_resume_point(const ResumePoint& point, const RunSpec& spec, const RunFolder& folder,
                        const Reporter& reporter) {
  const std::string place = spec.output.folder.string();
  const std::optional<Checkpoint>& checkpoint = point.checkpoint;
  if (checkpoint) check_checkpoint_suits(*checkpoint, spec, reporter);
  const Json summary = folder.summary();
  const RunNotes finished = notes_in_summary(summary);
  const std::string final_changes = folder.has_final() ? changes_to_final(spec, finished, summary) : "";
  const bool final_stands = folder.has_final() && final_changes.empty();
  const std::optional<std::string>& origin = spec.output.resuming.from;
  if (final_stands && has_same_length(finished, spec) && origin.value_or(finished.origin) == finished.origin)
    return true;
  if (folder.has_final() && !point.continues_folder) {
    refuse(
        "output_dir {} holds the final/ of a run with other settings, and no checkpoint to go on from{}Set another "
        "output_dir, or remove that one.",
        place, final_changes.empty() ? ". " : ":" + final_changes + "\n");
  }
  if (!checkpoint) return false;
  if (!point.continues_folder && !folder.checkpoints().empty()) {
    refuse("output_dir {} holds another run than {} is of. Set another output_dir.", place,
           checkpoint->folder().string());
  }
  const int64_t step = checkpoint->state().step;
  const bool may_be_same_run = finished.recipe.empty() || has_same_length(finished, spec);
  return final_stands && may_be_same_run && step == spec.training.steps && step == folder.checkpoints().back();
}

// The best checkpoint is needed only after the last step, which is too late to learn that it is gone.
void check_best_checkpoint(ResumePoint& point, const RunSpec& spec, Communicator& communicator,
                           const Reporter& reporter) {
  if (!point.checkpoint || !spec.training.best) return;
  const RunNotes notes = read_run_notes(point.checkpoint->notes());
  const std::string own_set = evaluation_digest(spec);
  point.trusts_log = !notes.best && notes.evaluation_set.value_or(own_set) == own_set;
  if (!notes.best) return;
  BestRecord best = *notes.best;
  if (best.folder.empty() && !point.continues_folder)
    best.folder = weakly_canonical(absolute(point.checkpoint->folder() / ".."));
  const Path path = checkpoint_path(best.folder.empty() ? spec.output.folder : Path(best.folder), best.step);
  std::string problem;
  if (best.measure != best_measure(spec)) {
    problem = "this run's best checkpoint so far was chosen by another evaluation set or metric";
  } else if (std::optional<Checkpoint> opened; best.step > 0) {
    const std::string damage = open_whole(opened, path, communicator);
    if (!damage.empty())
      problem = fmt::format("the best checkpoint so far, {}, is gone or damaged ({})", path.string(), damage);
  }
  if (problem.empty()) {
    point.best = best;
    return;
  }
  if (spec.output.resuming.with_changes)
    return reporter.warning(problem + ", so the best is chosen anew from here on.");
  throw SharedError(problem + ".\nUndo that, or set resume_with_changes to choose the best anew from here on.",
                    /*bad_input=*/true);
}

}  // namespace

void check_checkpoint_suits(const Checkpoint& checkpoint, const RunSpec& spec, const Reporter& reporter) {
  const Settings& settings = spec.settings;
  const OpenModel& model = spec.model;
  const std::string name = checkpoint.folder().string();
  const std::string changes = changes_text(read_run_notes(checkpoint.notes()), spec);
  if (!changes.empty() && !spec.output.resuming.with_changes) {
    refuse(
        "{} is of a run with other settings:{}\nUndo that to resume, set resume_with_changes to go on regardless, or "
        "set another output_dir.",
        name, changes);
  }
  if (const Path note = checkpoint.folder() / base_note_name; !model.base && exists(note)) {
    if (const uint64_t seed = read_base_note(note).seed; seed != model.base_note(*settings.seed).seed) {
      settings.seed.reject(fmt::format(
          "the frozen weights of {} were drawn from the seed {}, and would be replaced. Keep that seed. For another "
          "order of the samples, set data.seed.",
          name, seed));
    }
  }
  if (spec.training.starts_beyond_end) {
    const std::string rest = fmt::format("{} is already at step {}. For a shorter run, set another output_dir.", name,
                                         checkpoint.state().step);
    if (settings.max_steps.has_value()) settings.max_steps.reject(rest);
    settings.num_train_epochs.reject(rest);
  }
  if (!changes.empty()) reporter.warning("resuming with other settings:" + changes);
}

ResumePoint find_resume_point(RunSpec& spec, const RunFolder* folder, Communicator& communicator,
                              const Reporter& reporter) {
  const std::optional<std::string>& named = spec.output.resuming.from;
  const auto start_at = [&](const ResumePoint& point) -> const RunSpec& {
    fail_together(communicator, [&] { spec.start_at(point.state()); });
    return spec;
  };
  ResumePoint point{.checkpoint = newest_whole(spec.output, folder, communicator, reporter)};
  point.continues_folder = point.checkpoint.has_value();

  // A named checkpoint is where a run began. If the same command is given again, it goes on from where that has got to.
  const RunNotes own = point.checkpoint ? read_run_notes(point.checkpoint->notes()) : RunNotes{};
  const bool has_progressed =
      named && point.checkpoint && own.origin == *named && changes_since(own, start_at(point)).empty();
  if (named && !has_progressed) {
    std::optional<Checkpoint>& checkpoint = point.checkpoint;
    const std::string damage = open_whole(checkpoint, *named, communicator);
    fail_together(communicator, [&] {
      if (!checkpoint) spec.settings.saving.resume_from_checkpoint.reject("that is no whole checkpoint: " + damage);
    });
    std::error_code ignored;
    point.continues_folder =
        checkpoint &&
        equivalent(checkpoint->folder(), checkpoint_path(spec.output.folder, checkpoint->state().step), ignored);
  }
  start_at(point);
  fail_together(communicator,
                [&] { point.finished = folder != nullptr && check_resume_point(point, spec, *folder, reporter); });
  point.finished = all_reduce_max(communicator, point.finished ? 1 : 0) > 0;
  if (!point.finished) check_best_checkpoint(point, spec, communicator, reporter);
  return point;
}

RunNotes notes_of(const RunSpec& spec, const std::optional<BestRecord>& best) {
  return {.recipe = identity_of(spec),
          .config = spec.resolved.values,
          .origin = spec.output.resuming.from.value_or(""),
          .kept_defaults = spec.earlier.notes.kept_defaults,
          .revisions = spec.revisions,
          .evaluation_set = evaluation_digest(spec),
          .best = best};
}

void add_notes_to_summary(Json& summary, const RunSpec& spec, const std::optional<BestRecord>& best) {
  Json notes = notes_of(spec, best).to_json();
  summary["identity"] = notes["recipe"];
  for (const char* elsewhere : {"recipe", "config"}) notes.erase(elsewhere);
  summary["notes"] = std::move(notes);
  const std::string metric = spec.training.best.value_or(BestOptions{}).metric;
  if (best && best->step > 0)
    summary["best"] = {{"step", best->step}, {metric.ends_with("loss") ? "loss" : metric, best->loss}};
}

}  // namespace shardwise
