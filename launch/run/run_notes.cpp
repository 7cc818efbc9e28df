#include "launch/run/run_notes.h"

namespace shardwise {
namespace {

constexpr int notes_version = 2;  // the first had no number

Json object_at(const Json& parent, const char* key) {
  return parent.contains(key) && parent[key].is_object() ? parent[key] : Json::object();
}

// The first version's runs had these defaults. A stated value still comes first.
Json first_defaults(const Json& recipe, const Json& config) {
  Json kept = {{"num_train_epochs", 1},           {"save_total_limit", 2},         {"data.join_text", true},
               {"data.keep_tail", false},         {"data.eval_overlap", "keep"},   {"data.require_end_token", false},
               {"lora.allow_changed_base", true}, {"model.ignore_weights", {"*"}}, {"share_prefixes", false}};
  // An `optimizer` section without a rate meant DeepSpeed's 1e-3.
  if (recipe.value("optimizer.params.lr", Json()) == 1e-3) kept["optimizer.params.lr"] = 1e-3;
  // A recipe without learning_rate had a constant rate.
  if (!config.contains("lr_scheduler_type")) kept["lr_scheduler_type"] = nullptr;
  // Rows were cut at the model's context, or beside a stream at that stream's length.
  const Json length = recipe.value("data.sequence_length", Json());
  if (length == 1024 ||
      length == recipe.value("model.max_position_embeddings", recipe.value("model.n_positions", Json())))
    kept["data.sequence_length"] = length;
  return kept;
}

void upgrade_first_version(RunNotes& notes) {
  Json& recipe = notes.recipe;
  notes.kept_defaults = first_defaults(recipe, notes.config);
  notes.has_sampled_digests = true;
  // The scheduler's peak outranked the optimizer's rate, and both are now one setting.
  if (constexpr const char* peak = "scheduler.params.warmup_max_lr"; recipe.contains(peak))
    recipe["optimizer.params.lr"] = recipe[peak];
}

}  // namespace

Json RunNotes::to_json() const {
  Json notes = {{"version", notes_version},
                {"recipe", recipe},
                {"config", config},
                {"origin", origin},
                {"kept_defaults", kept_defaults},
                {"revisions", revisions},
                {"evaluation_set", evaluation_set.value_or("")},
                {"written_by", "shardwise " SHARDWISE_VERSION}};
  if (best) {
    notes["best"] = {{"measure", best->measure},
                     {"step", best->step},
                     {"loss", best->loss},
                     {"folder", best->folder},
                     {"evaluated", best->evaluated}};
  }
  return notes;
}

RunNotes read_run_notes(const Json& stored) {
  RunNotes notes{.recipe = object_at(stored, "recipe"), .config = object_at(stored, "config")};
  if (stored.contains("origin") && stored["origin"].is_string()) notes.origin = stored["origin"];
  if (!stored.contains("version")) {
    if (!notes.recipe.empty()) upgrade_first_version(notes);
    return notes;
  }
  notes.kept_defaults = object_at(stored, "kept_defaults");
  notes.revisions = object_at(stored, "revisions");
  notes.evaluation_set = stored.value("evaluation_set", "");
  if (const Json best = object_at(stored, "best"); !best.empty())
    notes.best = {best.at("measure"), best.at("step"), best.at("loss"), best.at("folder"), best.at("evaluated")};
  return notes;
}

RunNotes notes_in_summary(const Json& summary) {
  Json stored = object_at(summary, "notes");
  stored["recipe"] = object_at(summary, "identity");
  stored["config"] = object_at(object_at(summary, "plan"), "config");
  stored.emplace("origin", stored["config"].value("resume_from_checkpoint", Json()));
  return read_run_notes(stored);
}

}  // namespace shardwise
