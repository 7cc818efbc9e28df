#include "launch/run/resume.h"

#include <algorithm>

#include "launch/run/identity.h"
#include "runtime/io/text.h"

namespace shardwise {
namespace {

// The ranks share the reading of its files. Returns what is wrong with it, if anything.
std::string open_whole(std::optional<Checkpoint>& checkpoint, const Path& path, Communicator& communicator) {
  std::string damage;
  together(communicator, [&] {
    try {
      checkpoint.emplace(path).verify(communicator.rank(), communicator.ranks());
    } catch (const DamagedCheckpoint& error) {
      damage = error.what();
    }
  });
  const std::vector<std::string> all = communicator.share(damage);
  const auto first = std::ranges::find_if_not(all, &std::string::empty);
  if (first == all.end()) return "";
  checkpoint.reset();
  return *first;
}

std::optional<Checkpoint> newest_whole(const Setup& setup, const RunFolder* folder, Communicator& communicator,
                                       Console& console) {
  const Json steps =
      Json::parse(from_first_rank(communicator, folder != nullptr ? Json(folder->checkpoints()).dump() : ""));
  std::optional<Checkpoint> checkpoint;
  for (auto step = steps.rbegin(); step != steps.rend() && !checkpoint; ++step) {
    const std::string damage = open_whole(checkpoint, checkpoint_path(setup.output_dir, *step), communicator);
    if (!damage.empty())
      console.warning(fmt::format("checkpoint-{} is damaged, and is passed over: {}", step->dump(), damage));
  }
  if (checkpoint || steps.empty() || setup.resume_from) return checkpoint;
  throw SharedError(
      fmt::format("every checkpoint in {} is damaged. Restore one, or to train anew set another output_dir.",
                  setup.output_dir.string()),
      /*bad_input=*/true);
}

Json recipe_at(const Checkpoint& checkpoint) {
  const Json recipe = checkpoint.notes().is_object() ? checkpoint.notes().value("recipe", Json()) : Json();
  return recipe.is_object() ? recipe : Json::object();
}

// Rank 0's part of the decision. True if the run is finished.
bool judge(const Beginning& beginning, const Setup& setup, const RunFolder& folder, Console& console) {
  const std::string place = setup.output_dir.string();
  const std::optional<Checkpoint>& checkpoint = beginning.checkpoint;
  std::string changes;
  for (const std::string& line : checkpoint ? changes_between(recipe_at(*checkpoint), beginning.recipe, setup.settings)
                                            : std::vector<std::string>{}) {
    changes += "\n  " + line;
  }
  if (checkpoint && !changes.empty() && !setup.resume_with_changes) {
    refuse(
        "{} is of a run with other settings:{}\nUndo that to resume, set resume_with_changes to go on regardless, or "
        "set another output_dir.",
        checkpoint->folder().string(), changes);
  }
  if (folder.has_final() && is_same_run(folder.earlier_config(), setup.settings)) return true;
  if (folder.has_final() && !beginning.continues_folder) {
    refuse(
        "output_dir {} holds the final/ of a run with other settings, and no checkpoint to go on from. Set another "
        "output_dir, or remove that one.",
        place);
  }
  if (!checkpoint) return false;
  if (!beginning.continues_folder && !folder.checkpoints().empty()) {
    refuse("output_dir {} holds another run than {} is of. Set another output_dir.", place,
           checkpoint->folder().string());
  }
  const int64_t step = checkpoint->state().step;
  if (folder.has_final() && step == setup.steps && step == folder.checkpoints().back()) return true;
  if (setup.settings.peek<int64_t>("max_steps").value_or(step) < step) {
    setup.settings.reject("max_steps", fmt::format("{} is already at step {}.", checkpoint->folder().string(), step));
  }
  if (!changes.empty()) console.warning("resuming with other settings:" + changes);
  return false;
}

}  // namespace

Beginning find_beginning(Runner& runner, const RunFolder* folder, Communicator& communicator, Console& console) {
  const Setup& setup = runner.setup();
  Beginning beginning;
  const auto begin_at = [&](std::optional<Checkpoint> checkpoint) {
    beginning.checkpoint = std::move(checkpoint);
    together(communicator, [&] {
      beginning.recipe = runner.begin_at(beginning.checkpoint ? beginning.checkpoint->state() : TrainingState{});
    });
  };
  const std::optional<Checkpoint> newest = newest_whole(setup, folder, communicator, console);
  begin_at(newest);
  beginning.continues_folder = newest.has_value();

  // A named checkpoint is where a run began. The same command again goes on from where that has got to.
  const bool has_got_on = newest && newest->notes().contains("origin") &&
                          newest->notes()["origin"] == setup.resume_from.value_or("") &&
                          changes_between(recipe_at(*newest), beginning.recipe, setup.settings).empty();
  if (setup.resume_from && !has_got_on) {
    std::optional<Checkpoint> named;
    const std::string damage = open_whole(named, *setup.resume_from, communicator);
    together(communicator, [&] {
      if (!named) setup.settings.reject("resume_from_checkpoint", "that is no whole checkpoint: " + damage);
    });
    std::error_code ignored;
    beginning.continues_folder =
        named && equivalent(named->folder(), checkpoint_path(setup.output_dir, named->state().step), ignored);
    begin_at(named);
  }
  together(communicator, [&] { beginning.finished = folder != nullptr && judge(beginning, setup, *folder, console); });
  beginning.finished = largest_over_ranks(communicator, beginning.finished ? 1 : 0) > 0;
  return beginning;
}

Json notes_of(const Setup& setup, const Json& recipe) {
  return {{"recipe", recipe},
          {"config", setup.settings.resolved()},
          {"origin", setup.resume_from.value_or("")},
          {"written_by", "shardwise " SHARDWISE_VERSION}};
}

}  // namespace shardwise
