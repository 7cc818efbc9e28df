#include "launch/run/identity.h"

#include <algorithm>
#include <set>

#include "launch/config/keys.h"
#include "runtime/error.h"

namespace shardwise {
namespace {

constexpr const char* schedule_end = "scheduler.params.total_num_steps";
constexpr const char* run_end = "steps";
constexpr const char* run_samples = "samples";

// Returns the keys of a config that affect any of `kinds`, as a flat object.
Json keys_that_affect(std::set<Affects> kinds, const Json& config) {
  if (config.value("reproducible", Json()) == true) kinds.insert(Affects::rounding);
  Json flat = with_dotted_keys(config);
  std::erase_if(flat.get_ref<Json::object_t&>(),
                [&](const auto& entry) { return !kinds.contains(affected_by(entry.first)); });
  return flat;
}

// The same with the model's whole config.json, and with digests in place of the paths of weights and data.
Json portable_keys(const std::set<Affects>& kinds, const RunSpec& spec, Json config) {
  config["model"] = spec.model.description.config;
  Json flat = keys_that_affect(kinds, config);
  if (spec.model.base) flat["model.from"] = spec.digests.weights;
  if (spec.model.source.trained) flat["lora.from"] = spec.digests.adapter;
  // The model's config tells the other tasks apart.
  if (flat.value("task", Json()) != dpo_task && flat.value("task", Json()) != reward_task) flat.erase("task");
  flat.erase("num_labels");
  if (spec.reference) flat["model.reference"] = spec.digests.reference;
  if (spec.has_own_optimizer()) flat["optimizer.type"] = spec.workload->optimizer->name();
  flat["data.train"] = spec.digests.train;
  return flat;
}

// The earlier run's identity as it compares with `now`: with the default of each key that only `now` has, and with
// today's digests where its sampled ones match.
Json comparable(const RunNotes& earlier, const Json& now, const RunSpec& spec) {
  Json before = earlier.recipe;
  for (const auto& item : now.items()) {
    const Json value = earlier.kept_defaults.value(item.key(), default_of(item.key()));
    if (!value.is_null()) before.emplace(item.key(), value);
  }
  if (!earlier.has_sampled_digests) return before;
  const Digests sampled = spec.digests_of(Coverage::sampled);
  for (const auto& [key, digest] :
       {std::pair{"model.from", sampled.weights}, {"lora.from", sampled.adapter}, {"data.train", sampled.train}}) {
    if (now.contains(key) && before.value(key, Json()) == digest) before[key] = now[key];
  }
  return before;
}

std::vector<std::string> differing_keys(const Json& one, const Json& other) {
  std::set<std::string> keys;
  for (const Json* side : {&one, &other}) {
    for (const auto& item : side->items()) {
      if (one.value(item.key(), Json()) != other.value(item.key(), Json())) keys.insert(item.key());
    }
  }
  return {keys.begin(), keys.end()};
}

// Returns "KEY is A, but " + `verb` + " B".
std::string difference(const std::string& key, const Json& own, const Json& other, std::string_view verb) {
  if (key == "model.from" || key == "lora.from") return key + " has other starting weights";
  if (key == "model.reference") return key + " has other weights";
  if (key == "data.train" || key == "data.eval") {
    return key + " gives other tokens (or data.tokenizer, data.chat_template or data.format does)";
  }
  const auto value = [&](const Json& side) { return side.contains(key) ? shown(side[key]) : "not set"; };
  return fmt::format("{} is {}, but {} {}", key, value(own), verb, value(other));
}

}  // namespace

RunIdentity identity_of(const RunSpec& spec) {
  RunIdentity identity = portable_keys({Affects::results}, spec, spec.resolved.values);
  identity[run_end] = spec.training.steps.value_or(0);
  identity[run_samples] = spec.training.samples.value_or(0);
  return identity;
}

std::vector<std::string> changes_since(const RunNotes& earlier, const RunSpec& spec) {
  const RunIdentity now = identity_of(spec);
  const RunIdentity before = comparable(earlier, now, spec);
  const auto follows_run = [](const Json& identity) {
    return identity.value(schedule_end, Json()) == identity.value(run_end, Json());
  };
  std::vector<std::string> lines;
  for (const std::string& key : differing_keys(before, now)) {
    if (key == run_end || key == run_samples || (key == schedule_end && follows_run(before) && follows_run(now)))
      continue;
    lines.push_back(difference(key, now, before, "was"));
  }
  return lines;
}

bool has_same_length(const RunNotes& earlier, const RunSpec& spec) {
  const int64_t samples = spec.training.samples.value_or(0);
  return earlier.recipe.value(run_end, Json()) == spec.training.steps.value_or(0) &&
         earlier.recipe.value(run_samples, Json(samples)) == samples;
}

std::string evaluation_digest(const RunSpec& spec) {
  const Data& data = spec.data;
  if (!data.eval) return "";
  return Hash()
      .add(json_text(Json::array({spec.digests.eval, data.eval->count(), data.eval_ends, data.eval_names})))
      .digest();
}

void check_same_on_all_ranks(const RunSpec& spec, Communicator& communicator) {
  Json own = portable_keys({Affects::results, Affects::rounding, Affects::length, Affects::execution}, spec,
                           spec.resolved.values);
  own["data.eval"] = spec.digests.eval;
  const std::string text = json_text(own);
  const Json first = parse_own_json(broadcast_text(communicator, text));
  own = parse_own_json(text);
  fail_together(communicator, [&] {
    std::string lines;
    for (const std::string& key : differing_keys(first, own))
      lines += "\n  " + difference(key, own, first, "there it is");
    if (lines.empty()) return;
    refuse("rank {} differs from rank 0:{}\nGive every rank the same configs, model and data.", communicator.rank(),
           lines);
  });
}

}  // namespace shardwise
