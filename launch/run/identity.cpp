#include "launch/run/identity.h"

#include <algorithm>
#include <array>
#include <set>
#include <span>

#include "runtime/error.h"
#include "runtime/io/hash.h"

namespace shardwise {
namespace {

using Keys = std::span<const char* const>;

// Each stands for itself, and for all keys below it.
constexpr std::array of_one_host{"data.cache_dir", "hardware",   "host_memory_limit",
                                 "memory_limit",   "output_dir", "threads"};
constexpr std::array of_no_result{"accumulation_wave",
                                  "csv_monitor",
                                  "data.eval",
                                  "data.max_answer_length",
                                  "data.max_eval_samples",
                                  "device",
                                  "eval_on_start",
                                  "eval_steps",
                                  "gradient_accumulation_steps",
                                  "logging_steps",
                                  "max_shard_size",
                                  "max_skipped_steps",
                                  "model._name_or_path",
                                  "model.architectures",
                                  "model.dtype",
                                  "model.torch_dtype",
                                  "model.transformers_version",
                                  "model.use_cache",
                                  "offload_activations",
                                  "optimizer.params.torch_adam",
                                  "recompute",
                                  "resume_from_checkpoint",
                                  "resume_with_changes",
                                  "save_dtype",
                                  "save_minutes",
                                  "save_steps",
                                  "save_total_limit",
                                  "stall_timeout",
                                  "strategy",
                                  "tensor_fusion",
                                  "tensorboard",
                                  "trace_step",
                                  "zero_optimization"};
constexpr std::array of_length{"max_steps", "num_train_epochs"};
constexpr std::array within_digests{"data.chat_date", "data.chat_template", "data.format", "data.tokenizer"};

constexpr const char* schedule_end = "scheduler.params.total_num_steps";
constexpr const char* run_end = "steps";

void flatten(const Json& section, const std::string& prefix, Json& flat) {
  for (const auto& item : section.items()) {
    item.value().is_object() ? flatten(item.value(), prefix + item.key() + ".", flat)
                             : void(flat[prefix + item.key()] = item.value());
  }
}

Json flat_without(const Json& config, std::initializer_list<Keys> lists) {
  Json flat = Json::object();
  flatten(config, "", flat);
  for (const Keys& keys : lists) {
    for (const std::string_view key : keys) {
      std::erase_if(flat.get_ref<Json::object_t&>(),
                    [&](const auto& entry) { return (entry.first + ".").starts_with(std::string(key) + "."); });
    }
  }
  return flat;
}

// How a batch is cut changes only rounding, which matters if the same bits were asked for.
Json maths_of(const Json& config) {
  Json flat = flat_without(config, {of_one_host, of_no_result});
  if (flat.value("reproducible", Json()) != true) flat.erase("train_micro_batch_size_per_gpu");
  return flat;
}

// Both are flat.
Json with_defaults(Json before, const Json& now, const Config& config) {
  for (const auto& item : config.defaults().items()) {
    if (now.contains(item.key())) before.emplace(item.key(), item.value());
  }
  return before;
}

// By the start of each tensor.
std::string digest_of(const StoredWeights& weights) {
  Hash hash;
  for (int index = 0; index < std::ssize(weights.parameters()); ++index) {
    std::vector<float> values(std::min<int64_t>(256, weights.parameters()[index].elements()));
    weights.source()(index, 0, values);
    hash.add({reinterpret_cast<const char*>(values.data()), values.size() * sizeof(float)});
  }
  return hash.digest();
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

// "KEY is A, but " + `verb` + " B"
std::string difference(const std::string& key, const Json& own, const Json& other, std::string_view verb) {
  if (key == "model.from") return "model.from has other starting weights";
  if (key == "data.train" || key == "data.eval") {
    return key + " gives other tokens (or data.tokenizer, data.chat_template or data.format does)";
  }
  const auto value = [&](const Json& side) { return side.contains(key) ? shown(side[key]) : "not set"; };
  return fmt::format("{} is {}, but {} {}", key, value(own), verb, value(other));
}

}  // namespace

Json identity_of(const RunSpec& spec, const StoredWeights* weights) {
  Json config = spec.config.resolved();
  config["model"] = spec.description.config;
  Json identity = flat_without(maths_of(config), {of_length, within_digests});
  if (weights != nullptr) identity["model.from"] = digest_of(*weights);
  identity["data.train"] = spec.data.train ? spec.data.train->fingerprint() : "";
  identity[run_end] = spec.steps.value_or(0);
  return identity;
}

std::vector<std::string> changes_between(const Json& stored, const Json& now, const Config& config) {
  const Json before = with_defaults(stored, now, config);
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

bool is_same_run(const Json& before, const Config& config) {
  const Json& now = config.resolved();
  constexpr const char* origin = "resume_from_checkpoint";
  return with_defaults(maths_of(before), maths_of(now), config) == maths_of(now) &&
         (!now.at(origin).is_string() || now.at(origin) == before.value(origin, Json()));
}

void check_same_on_all_ranks(const RunSpec& spec, const Json& identity, Communicator& communicator) {
  Json own = flat_without(spec.config.resolved(), {of_one_host, within_digests});
  own.update(identity);
  own["data.eval"] = spec.data.eval ? spec.data.eval->fingerprint() : "";
  const std::string text = json_text(own);
  const Json first = Json::parse(broadcast_text(communicator, text));
  own = Json::parse(text);
  fail_together(communicator, [&] {
    std::string lines;
    for (const std::string& key : differing_keys(first, own)) {
      if (key != run_end) lines += "\n  " + difference(key, own, first, "there it is");
    }
    if (lines.empty()) return;
    refuse("rank {} differs from rank 0:{}\nGive every rank the same configs, model and data.", communicator.rank(),
           lines);
  });
}

}  // namespace shardwise
