#include "launch/run/identity.h"

#include <algorithm>
#include <set>

#include "runtime/error.h"

namespace shardwise {
namespace {

constexpr const char* schedule_end = "scheduler.params.total_num_steps";
constexpr const char* run_end = "steps";

void flatten(const Json& section, const std::string& prefix, Json& flat) {
  for (const auto& item : section.items()) {
    item.value().is_object() ? flatten(item.value(), prefix + item.key() + ".", flat)
                             : void(flat[prefix + item.key()] = item.value());
  }
}

// Returns the keys of a config that affect any of `kinds`, as a flat object.
Json keys_that_affect(std::set<Affects> kinds, const Json& config) {
  if (config.value("reproducible", Json()) == true) kinds.insert(Affects::rounding);
  Json flat = Json::object();
  flatten(config, "", flat);
  std::erase_if(flat.get_ref<Json::object_t&>(),
                [&](const auto& entry) { return !kinds.contains(affected_by(entry.first)); });
  return flat;
}

// The same with the model's whole config.json, and with digests in place of the paths of weights and data.
Json portable_keys(const std::set<Affects>& kinds, const StatedRun& stated, Json config) {
  config["model"] = stated.model.description.config;
  Json flat = keys_that_affect(kinds, config);
  if (stated.model.base) flat["model.from"] = stated.digests.weights;
  if (stated.model.source.trained) flat["lora.from"] = stated.digests.adapter;
  flat["data.train"] = stated.digests.train;
  return flat;
}

// Adds the default of each key that only `now` has. Both are flat.
Json with_defaults(Json before, const Json& now) {
  for (const auto& item : now.items()) {
    if (Json value = default_of(item.key()); !value.is_null()) before.emplace(item.key(), std::move(value));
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
  if (key == "data.train" || key == "data.eval") {
    return key + " gives other tokens (or data.tokenizer, data.chat_template or data.format does)";
  }
  const auto value = [&](const Json& side) { return side.contains(key) ? shown(side[key]) : "not set"; };
  return fmt::format("{} is {}, but {} {}", key, value(own), verb, value(other));
}

}  // namespace

RunIdentity identity_of(const RunSpec& spec) {
  RunIdentity identity = portable_keys({Affects::results}, spec.stated, spec.config.resolved());
  identity[run_end] = spec.training.steps.value_or(0);
  return identity;
}

std::vector<std::string> changes_since(const RunIdentity& stored, const RunSpec& spec) {
  const RunIdentity now = identity_of(spec);
  const RunIdentity before = with_defaults(stored, now);
  const auto follows_run = [](const Json& identity) {
    return identity.value(schedule_end, Json()) == identity.value(run_end, Json());
  };
  std::vector<std::string> lines;
  for (const std::string& key : differing_keys(before, now)) {
    if (key == run_end || (key == schedule_end && follows_run(before) && follows_run(now))) continue;
    lines.push_back(difference(key, now, before, "was"));
  }
  return lines;
}

bool repeats_earlier_start(const RunSpec& spec) {
  const std::set kinds{Affects::results, Affects::tokens, Affects::length};
  const Json& before = spec.stated.earlier_config.values();
  const Json now = keys_that_affect(kinds, spec.config.resolved());
  const std::optional<std::string>& origin = spec.stated.output.resuming.from;
  Json earlier = with_defaults(keys_that_affect(kinds, before), now);
  // The first release noted the kind of the model's own template, although the config had named none.
  if (!now.contains("data.chat_template")) earlier.erase("data.chat_template");
  return earlier == now && (!origin || before.value("resume_from_checkpoint", Json()) == *origin);
}

void check_same_on_all_ranks(const StatedRun& stated, Communicator& communicator) {
  Json own = portable_keys({Affects::results, Affects::rounding, Affects::length, Affects::execution}, stated,
                           stated.config.resolved());
  own["data.eval"] = stated.digests.eval;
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
