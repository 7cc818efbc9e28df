#include "launch/run/resume.h"

#include <algorithm>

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
                                       Console& console) {
  const Json steps =
      parse_own_json(broadcast_text(communicator, folder != nullptr ? json_text(folder->checkpoints()) : ""));
  std::optional<Checkpoint> checkpoint;
  for (auto step = steps.rbegin(); step != steps.rend() && !checkpoint; ++step) {
    const std::string damage = open_whole(checkpoint, checkpoint_path(output.folder, *step), communicator);
    if (!damage.empty())
      console.warning(fmt::format("checkpoint-{} is damaged, and is passed over: {}", step->dump(), damage));
  }
  if (checkpoint || steps.empty() || output.resuming.from) return checkpoint;
  throw SharedError(
      fmt::format("every checkpoint in {} is damaged. Restore one, or to train anew set another output_dir.",
                  output.folder.string()),
      /*bad_input=*/true);
}

Json identity_at(const Checkpoint& checkpoint) {
  const Json identity = checkpoint.notes().is_object() ? checkpoint.notes().value("recipe", Json()) : Json();
  return identity.is_object() ? identity : Json::object();
}

// Returns an indented line for each change.
std::string changes_text(const RunIdentity& stored, const RunSpec& spec) {
  std::string text;
  for (const std::string& line : changes_since(stored, spec)) text += "\n  " + line;
  return text;
}

// How this run's final/ would differ from the one that is there.
std::string changes_to_final(const RunSpec& spec, const RunFolder& folder) {
  const RunIdentity stored = folder.summary().value(identity_in_summary, Json());
  std::string text = stored.is_object() ? changes_text(stored, spec) : "";
  const Path config =
      spec.stated.output.folder / "final" / (spec.stated.model.tuning.adapter ? base_config_name : "config.json");
  const DType wanted = spec.stated.save_type;
  if (spec.config.peek<std::string>("save_dtype") && exists(config) && declared_type(config) != wanted)
    text += fmt::format("\n  save_dtype is {}, but was {}", name_of(wanted), name_of(declared_type(config)));
  return text;
}

// This is rank 0's part of the decision. Returns whether the run is already finished.
bool check_resume_point(const ResumePoint& point, const RunSpec& spec, const RunFolder& folder, Console& console) {
  const std::string place = spec.stated.output.folder.string();
  const std::optional<Checkpoint>& checkpoint = point.checkpoint;
  const std::string changes = checkpoint ? changes_text(identity_at(*checkpoint), spec) : "";
  if (checkpoint && !changes.empty() && !spec.stated.output.resuming.with_changes) {
    refuse(
        "{} is of a run with other settings:{}\nUndo that to resume, set resume_with_changes to go on regardless, or "
        "set another output_dir.",
        checkpoint->folder().string(), changes);
  }
  const std::string final_changes = folder.has_final() ? changes_to_final(spec, folder) : "";
  const bool final_stands = folder.has_final() && final_changes.empty();
  if (final_stands && repeats_earlier_start(spec)) return true;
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
  if (final_stands && step == spec.training.steps && step == folder.checkpoints().back()) return true;
  if (spec.config.peek<int64_t>("max_steps").value_or(step) < step) {
    spec.config.reject("max_steps", fmt::format("{} is already at step {}.", checkpoint->folder().string(), step));
  }
  if (!changes.empty()) console.warning("resuming with other settings:" + changes);
  return false;
}

}  // namespace

ResumePoint find_resume_point(const SettledJob& settled, const RunFolder* folder, Communicator& communicator,
                              Console& console) {
  const StatedRun& stated = settled.stated;
  const std::optional<std::string>& named = stated.output.resuming.from;
  const auto spec_at = [&](const ResumePoint& point) {
    return compute_together(communicator, [&] { return make_run_spec(settled, point.state()); });
  };
  ResumePoint point{.checkpoint = newest_whole(stated.output, folder, communicator, console)};
  point.continues_folder = point.checkpoint.has_value();

  // A named checkpoint is where a run began. If the same command is given again, it goes on from where that has got to.
  const bool has_got_on = named && point.checkpoint && point.checkpoint->notes().contains("origin") &&
                          point.checkpoint->notes()["origin"] == *named &&
                          changes_since(identity_at(*point.checkpoint), spec_at(point)).empty();
  if (named && !has_got_on) {
    std::optional<Checkpoint>& checkpoint = point.checkpoint;
    const std::string damage = open_whole(checkpoint, *named, communicator);
    fail_together(communicator, [&] {
      if (!checkpoint) stated.config.reject("resume_from_checkpoint", "that is no whole checkpoint: " + damage);
    });
    std::error_code ignored;
    point.continues_folder =
        checkpoint &&
        equivalent(checkpoint->folder(), checkpoint_path(stated.output.folder, checkpoint->state().step), ignored);
  }
  const RunSpec spec = spec_at(point);
  fail_together(communicator,
                [&] { point.finished = folder != nullptr && check_resume_point(point, spec, *folder, console); });
  point.finished = all_reduce_max(communicator, point.finished ? 1 : 0) > 0;
  return point;
}

Json notes_of(const RunSpec& spec) {
  return {{"recipe", identity_of(spec)},
          {"config", spec.config.resolved()},
          {"origin", spec.stated.output.resuming.from.value_or("")},
          {"written_by", "shardwise " SHARDWISE_VERSION}};
}

}  // namespace shardwise
