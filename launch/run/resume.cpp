#include "launch/run/resume.h"

#include <algorithm>

#include "launch/run/identity.h"
#include "runtime/io/text.h"

namespace shardwise {
namespace {

// The ranks share the reading of its files. Returns what is wrong with it, if anything.
std::string open_whole(std::optional<Checkpoint>& checkpoint, const Path& path, Communicator& communicator) {
  std::string damage;
  fail_together(communicator, [&] {
    try {
      checkpoint.emplace(path).verify(communicator.rank(), communicator.ranks());
    } catch (const DamagedCheckpoint& error) {
      damage = error.what();
    }
  });
  const std::vector<std::string> all = communicator.all_gather_text(damage);
  const auto first = std::ranges::find_if_not(all, &std::string::empty);
  if (first == all.end()) return "";
  checkpoint.reset();
  return *first;
}

std::optional<Checkpoint> newest_whole(const RunSpec& spec, const RunFolder* folder, Communicator& communicator,
                                       Console& console) {
  const Json steps =
      Json::parse(broadcast_text(communicator, folder != nullptr ? Json(folder->checkpoints()).dump() : ""));
  std::optional<Checkpoint> checkpoint;
  for (auto step = steps.rbegin(); step != steps.rend() && !checkpoint; ++step) {
    const std::string damage = open_whole(checkpoint, checkpoint_path(spec.output_dir, *step), communicator);
    if (!damage.empty())
      console.warning(fmt::format("checkpoint-{} is damaged, and is passed over: {}", step->dump(), damage));
  }
  if (checkpoint || steps.empty() || spec.resume_from) return checkpoint;
  throw SharedError(
      fmt::format("every checkpoint in {} is damaged. Restore one, or to train anew set another output_dir.",
                  spec.output_dir.string()),
      /*bad_input=*/true);
}

Json identity_at(const Checkpoint& checkpoint) {
  const Json identity = checkpoint.notes().is_object() ? checkpoint.notes().value("recipe", Json()) : Json();
  return identity.is_object() ? identity : Json::object();
}

// Rank 0's part of the decision. True if the run is finished.
bool check_resume_point(const ResumePoint& point, const RunSpec& spec, const RunFolder& folder, Console& console) {
  const std::string place = spec.output_dir.string();
  const std::optional<Checkpoint>& checkpoint = point.checkpoint;
  std::string changes;
  for (const std::string& line : checkpoint ? changes_between(identity_at(*checkpoint), point.identity, spec.config)
                                            : std::vector<std::string>{}) {
    changes += "\n  " + line;
  }
  if (checkpoint && !changes.empty() && !spec.resume_with_changes) {
    refuse(
        "{} is of a run with other settings:{}\nUndo that to resume, set resume_with_changes to go on regardless, or "
        "set another output_dir.",
        checkpoint->folder().string(), changes);
  }
  if (folder.has_final() && is_same_run(folder.earlier_config(), spec.config)) return true;
  if (folder.has_final() && !point.continues_folder) {
    refuse(
        "output_dir {} holds the final/ of a run with other settings, and no checkpoint to go on from. Set another "
        "output_dir, or remove that one.",
        place);
  }
  if (!checkpoint) return false;
  if (!point.continues_folder && !folder.checkpoints().empty()) {
    refuse("output_dir {} holds another run than {} is of. Set another output_dir.", place,
           checkpoint->folder().string());
  }
  const int64_t step = checkpoint->state().step;
  if (folder.has_final() && step == spec.steps && step == folder.checkpoints().back()) return true;
  if (spec.config.peek<int64_t>("max_steps").value_or(step) < step) {
    spec.config.reject("max_steps", fmt::format("{} is already at step {}.", checkpoint->folder().string(), step));
  }
  if (!changes.empty()) console.warning("resuming with other settings:" + changes);
  return false;
}

}  // namespace

ResumePoint find_resume_point(ActiveRun& active, const RunFolder* folder, Communicator& communicator,
                              Console& console) {
  const RunSpec& spec = active.spec();
  ResumePoint point;
  const auto begin_at = [&](std::optional<Checkpoint> checkpoint) {
    point.checkpoint = std::move(checkpoint);
    fail_together(communicator, [&] {
      point.identity = active.begin_at(point.checkpoint ? point.checkpoint->state() : TrainingState{});
    });
  };
  const std::optional<Checkpoint> newest = newest_whole(spec, folder, communicator, console);
  begin_at(newest);
  point.continues_folder = newest.has_value();

  // A named checkpoint is where a run began. The same command again goes on from where that has got to.
  const bool has_got_on = newest && newest->notes().contains("origin") &&
                          newest->notes()["origin"] == spec.resume_from.value_or("") &&
                          changes_between(identity_at(*newest), point.identity, spec.config).empty();
  if (spec.resume_from && !has_got_on) {
    std::optional<Checkpoint> named;
    const std::string damage = open_whole(named, *spec.resume_from, communicator);
    fail_together(communicator, [&] {
      if (!named) spec.config.reject("resume_from_checkpoint", "that is no whole checkpoint: " + damage);
    });
    std::error_code ignored;
    point.continues_folder =
        named && equivalent(named->folder(), checkpoint_path(spec.output_dir, named->state().step), ignored);
    begin_at(named);
  }
  fail_together(communicator,
                [&] { point.finished = folder != nullptr && check_resume_point(point, spec, *folder, console); });
  point.finished = all_reduce_max(communicator, point.finished ? 1 : 0) > 0;
  return point;
}

Json notes_of(const RunSpec& spec, const Json& identity) {
  return {{"recipe", identity},
          {"config", spec.config.resolved()},
          {"origin", spec.resume_from.value_or("")},
          {"written_by", "shardwise " SHARDWISE_VERSION}};
}

}  // namespace shardwise
