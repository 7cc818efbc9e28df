#include "launch/config/translate.h"

#include <algorithm>
#include <array>
#include <set>

#include "launch/config/data_mixtures.h"
#include "launch/config/keys.h"
#include "launch/config/other_trainers.h"
#include "runtime/error.h"
#include "runtime/io/text.h"
#include "runtime/sorting.h"

namespace shardwise {
namespace {

using Changes = std::vector<Change>;

std::string last_part(const std::string& key) { return key.substr(key.rfind('.') + 1); }

// Suggests a close spelling within the key's own section, or else the one known key of that name in another. A key
// that does nothing is no help.
std::string suggestion(const std::string& key) {
  const std::string section = key.substr(0, key.rfind('.') + 1);
  std::set<std::string> neighbours;
  std::vector<std::string> namesakes;
  for (const auto& [known, rule] : known_keys()) {
    if (rule.role == Role::inert) continue;
    if (last_part(known) == last_part(key)) namesakes.push_back(known);
    if (known.starts_with(section))
      neighbours.insert(known.substr(section.size(), known.find('.', section.size()) - section.size()));
  }
  if (namesakes.size() == 1) return fmt::format(" Did you mean {}?", namesakes.front());
  if (const std::string advice = advice_on_script_key(key); !advice.empty()) return " " + advice;
  return did_you_mean(last_part(key), {neighbours.begin(), neighbours.end()}, section);
}

// Moves a value to the key that has replaced its own.
void rename(Json& section, const std::string& within, const char* old_key, const char* new_key,
            const std::string& origin) {
  if (!section.contains(old_key)) return;
  const Json value = section[old_key];
  section.erase(old_key);
  if (!value.is_null() && section.contains(new_key)) {
    refuse("{}: {}{} is the old spelling of {}{}, and both are given. Keep one.", origin, within, old_key, within,
           new_key);
  }
  section.emplace(new_key, value);
}

void expand_zero_section(Json& zero, const std::string& origin) {
  if (zero.is_boolean()) zero = {{"stage", zero == true ? 1 : 0}};
  for (const auto& [old_key, new_key] :
       {std::pair{"cpu_offload", "offload_optimizer"}, {"cpu_offload_param", "offload_param"}}) {
    if (!zero.contains(old_key) || !zero[old_key].is_boolean()) continue;
    zero[old_key] = {{"device", zero[old_key] == true ? "cpu" : "none"}};
    rename(zero, "zero_optimization.", old_key, new_key, origin);
  }
}

// Renamed keys, and short forms such as `"bf16": true`, which change the shape of the tree.
Json in_long_form(Json config, const std::string& origin) {
  rename(config, "", "bfloat16", "bf16", origin);
  rename(config, "", "evaluation_strategy", "eval_strategy", origin);
  rename(config, "", "max_seq_length", "max_length", origin);
  for (const char* section : {"bf16", "fp16", "lora"}) {
    if (config.value(section, Json()).is_boolean()) config[section] = {{"enabled", config[section]}};
  }
  // Any `lora` section switches LoRA on, unless lora.enabled has a value.
  if (config.value("lora", Json()).is_object()) config["lora"].emplace("enabled", "auto");
  if (config.contains("zero_optimization")) expand_zero_section(config["zero_optimization"], origin);
  // In DeepSpeed, `lr` stands in for whichever of Muon's two rates is missing.
  if (const Json::json_pointer rate("/optimizer/params/muon_lr"); config.contains(rate) && config[rate].is_number()) {
    Json& params = config["optimizer"]["params"];
    if (params.value("lr", Json()).is_number()) params.emplace("adam_lr", Json(params["lr"]));
    params.erase("lr");
  }
  if (config.value("packing", Json()) == false) config.erase("packing_strategy");
  // YAML reads an unquoted no as false.
  for (const char* key : {"eval_strategy", "save_strategy"}) {
    if (config.value(key, Json()) == false) config[key] = "no";
  }
  if (const Json kwargs = config.value("lr_scheduler_kwargs", Json()); kwargs.is_string())
    config["lr_scheduler_kwargs"] = parse_json_or_text(kwargs.get<std::string>(), "lr_scheduler_kwargs");
  return config;
}

// The values by which the Trainer and TRL say "none" or "not set".
Json with_trainer_meaning(const std::string& key, Json value) {
  if (value.is_null() && (key == "save_total_limit" || key == "max_grad_norm")) return 0;
  if (key == "max_steps" && value == -1) return nullptr;
  if (key == "dataset_text_field" && value == "text") return nullptr;  // says nothing about the rows' format
  if (key == "eos_token" && value == "<EOS_TOKEN>") return nullptr;    // a saved config masks every *_token
  if (key == "pad_token" && value == "<PAD_TOKEN>") return nullptr;
  if (key == "hub_token" && value == "<HUB_TOKEN>") return nullptr;
  if ((key == "packing" && value == false) || (key == "model_revision" && value == "main")) return nullptr;
  if (key == "warmup_ratio" && value == 0) return nullptr;
  if (key == "lora_target_modules" && value == Json::array({"all-linear"})) return "all-linear";
  return value;
}

Change checked_change(Entry entry) {
  const std::string& key = entry.key;
  const auto known = known_keys().find(key);
  const bool is_known = known != known_keys().end();
  if (is_model_override(key) && entry.value != "auto") return {Change::Kind::set, entry};  // null is a value there
  if (entry.value.is_null() && (is_known || is_section(key))) return {Change::Kind::remove, entry};
  if (entry.value == "auto" && key != "strategy" && (is_known || is_model_override(key))) {
    entry.value = nullptr;
    entry.is_auto = true;
    return {Change::Kind::keep, entry};
  }
  if (is_section(key)) {
    entry.problem = fmt::format("is {}, but it must be an object in braces.", shown(entry.value));
  } else if (!is_known) {
    entry.problem = "is not a known key." + suggestion(key);
  } else if (const std::optional<Json> canonical = known->second.canonical(entry.value)) {
    entry.value = *canonical;
  } else if (!entry.value.is_object() || (key != "data.eval" && key != "data.train")) {  // see merge()
    entry.problem = fmt::format("is {}, but {}", shown(entry.value), known->second.demand);
  }
  return {Change::Kind::set, entry};
}

void add_changes(const Entry& place, const Json& value, Changes& changes) {
  if (is_section(place.key) && value == "auto") return;
  if (!is_section(place.key) || !value.is_object()) {
    Entry entry = place;
    entry.value = with_trainer_meaning(entry.key, value);
    return changes.push_back(checked_change(std::move(entry)));
  }
  for (const auto& [name, member] : value.items()) {
    if (name.starts_with('_') || name == "$schema") continue;
    if (name.empty() || name.find('.') != std::string::npos)
      refuse("{}: {} cannot be a key. Write each level of a path as an object of its own.", place.origin, shown(name));
    Entry inner = place;
    inner.key = inner.spelling = place.key.empty() ? name : fmt::format("{}.{}", place.key, name);
    add_changes(inner, member, changes);
  }
}

// A flag that stands for one value of a key. False only rules that value out.
void translate_flag(Change& change, const char* ours, const Json& value) {
  if (change.kind == Change::Kind::remove) change.kind = Change::Kind::take_back;
  if (change.kind == Change::Kind::set && change.entry.value == false) change.kind = Change::Kind::rule_out;
  change.entry.key = ours;
  if (change.kind != Change::Kind::keep) change.entry.value = value;
}

void give_our_name(Change& change) {
  Entry& entry = change.entry;
  const std::string theirs = entry.key;
  const auto spelling = std::ranges::find(plain_spellings(), theirs, &Spelling::theirs);
  if (spelling != plain_spellings().end()) {
    entry.key = spelling->ours;
    if (change.kind == Change::Kind::remove && spelling->null_is_unset) change.kind = Change::Kind::take_back;
  }
  if (theirs == "adam_beta1" || theirs == "adam_beta2")
    entry.key = theirs.back() == '1' ? first_beta_key : second_beta_key;
  if (theirs == "optimizer.params.muon_lr") entry.key = "optimizer.params.lr";
  if (theirs == "test_split_size")
    entry.key = entry.value.is_number_integer() ? "data.eval_samples" : "data.eval_fraction";
  if (theirs == "use_peft") entry.key = "lora.enabled";
  if (theirs == "warmup_ratio") {
    entry.key = "warmup_steps";
    if (change.kind == Change::Kind::remove) change.kind = Change::Kind::take_back;
  }
  if (theirs == "zero_optimization.mics_shard_size") {
    entry.key = "zero_optimization.shard_ranks";
    if (entry.value == -1) change.kind = Change::Kind::take_back;
  }
  if (theirs == "train_sampling_strategy") {
    entry.key = "data.shuffle";
    if (change.kind == Change::Kind::set) entry.value = entry.value != "sequential";
  }
  // DeepSpeed has a section of that name, which has no effect.
  if (theirs == "gradient_checkpointing" || (theirs == "activation_checkpointing" && entry.value == true))
    translate_flag(change, "recompute.level", 4);
  if (theirs == "load_in_4bit") translate_flag(change, "quantization", "nf4");
  if (theirs == "use_cpu") translate_flag(change, "device", "cpu");
}

void split_betas(Changes& changes) {
  const auto both = std::ranges::find_if(changes, [](const Change& change) {
    return change.entry.key == "optimizer.params.betas" && change.kind == Change::Kind::set &&
           change.entry.problem.empty();
  });
  if (both == changes.end()) return;
  Change second = *both;
  second.entry.key = second_beta_key;
  second.entry.value = both->entry.value[1];
  both->entry.key = first_beta_key;
  both->entry.value = Json(both->entry.value[0]);
  changes.push_back(std::move(second));
}

// What to_json_string() writes has every argument, so a default there cannot be told from a choice. These three
// defaults would contradict a DeepSpeed scheduler or shardwise's loss, although nobody has asked for them.
void soften_saved_defaults(const Json& values, Changes& changes) {
  const bool is_saved = values.contains("skip_memory_metrics") && values.contains("ddp_timeout");
  const Json ratio = values.value("warmup_ratio", Json());
  const bool has_ratio = ratio.is_number() && ratio > 0;
  for (Change& change : changes) {
    const std::string& name = change.entry.spelling;
    const Json& value = change.entry.value;
    if ((name == "warmup_steps" && value == 0 && (is_saved || has_ratio)) ||
        (is_saved && name == "lr_scheduler_type" && value == "linear") ||
        (is_saved && name == "average_tokens_across_devices" && value == false))
      change.kind = Change::Kind::suggest;
  }
}

// A key that in_long_form() has made is on the line of its section. 0 if it is not known.
int line_of_key(std::string key, const Source& source) {
  while (!source.lines.contains(key) && key.find('.') != std::string::npos) key.resize(key.rfind('.'));
  return source.lines.contains(key) ? source.lines.at(key) : 0;
}

bool contradict(const Change& one, const Change& other) {
  if (one.kind > other.kind) return contradict(other, one);
  if (other.kind != Change::Kind::set || !one.entry.problem.empty() || !other.entry.problem.empty()) return false;
  if (one.kind == Change::Kind::rule_out)
    return one.entry.value == other.entry.value && other.entry.spelling != "activation_checkpointing";
  if (one.kind == Change::Kind::keep) return other.entry.spelling == "use_peft" && other.entry.value == false;
  return one.kind == Change::Kind::set && one.entry.value != other.entry.value;
}

void check_agreement(const Changes& changes) {
  std::multimap<std::string, const Change*> seen;
  for (const Change& change : changes) {
    for (auto [same, end] = seen.equal_range(change.entry.key); same != end; ++same) {
      if (!contradict(*same->second, change)) continue;
      std::array both{same->second->entry, change.entry};
      for (Entry& entry : both) {
        if (entry.is_auto) entry.value = true;
      }
      if (same->second->kind == Change::Kind::rule_out)
        both[0] = {both[0].spelling, false, both[0].origin, both[0].spelling, 0};
      both[0].reject_beside(both[1]);
    }
    seen.emplace(change.entry.key, &change);
  }
}

}  // namespace

const std::map<std::string, std::string>& trainer_optimizers() {
  static const std::map<std::string, std::string> all{
      {"adamw_torch", "AdamW"},        {"adamw_torch_fused", "AdamW"},    {"adamw_hf", "AdamW"},
      {"adamw_apex_fused", "AdamW"},   {"paged_adamw_32bit", "AdamW"},    {"adamw_8bit", "AdamW8bit"},
      {"adamw_bnb_8bit", "AdamW8bit"}, {"adamw_torch_8bit", "AdamW8bit"}, {"paged_adamw_8bit", "AdamW8bit"},
      {"lion_32bit", "Lion"},          {"paged_lion_32bit", "Lion"},      {"sgd", "SGD"}};
  return all;
}

const std::vector<Spelling>& plain_spellings() {
  static const std::vector<Spelling> all{{"model_name_or_path", "model.from", true},
                                         {"dataset_name", "data.train", true},
                                         {"dataset_text_field", "data.columns.text", true},
                                         {"chat_template_path", "data.chat_template", true},
                                         {"chat_template", "data.chat_template", true},
                                         {"dataset_id_or_path", "data.train", true},
                                         {"tokenizer_name_or_path", "data.tokenizer", true},
                                         {"wandb_project", "wandb.project", true},
                                         {"wandb_entity", "wandb.team", true},
                                         {"wandb_run_group", "wandb.group", true},
                                         {"hub_model_revision", "hub_revision", true},
                                         {"data_seed", "data.seed", true},
                                         {"per_device_train_batch_size", "train_micro_batch_size_per_gpu"},
                                         {"learning_rate", "optimizer.params.lr"},
                                         {"scheduler.params.warmup_max_lr", "optimizer.params.lr", true},
                                         {"weight_decay", "optimizer.params.weight_decay"},
                                         {"adam_epsilon", "optimizer.params.eps"},
                                         {"max_grad_norm", "gradient_clipping"},
                                         {"dtype", "save_dtype", true},
                                         {"torch_dtype", "save_dtype", true},
                                         {"model.dtype", "save_dtype", true},
                                         {"model.torch_dtype", "save_dtype", true},
                                         {"lora_r", "lora.r"},
                                         {"lora_task_type", "lora.task_type", true},
                                         {"model.num_labels", "num_labels", true},
                                         {"lora_alpha", "lora.lora_alpha"},
                                         {"lora_dropout", "lora.lora_dropout"},
                                         {"lora_target_modules", "lora.target_modules", true},
                                         {"lora_modules_to_save", "lora.modules_to_save", true},
                                         {"lora_target_parameters", "lora.target_parameters", true},
                                         {"trust_remote_code", "model.trust_remote_code"},
                                         {"use_rslora", "lora.use_rslora"}};
  return all;
}

std::vector<Change> translate(const Source& source, int place) {
  refuse_other_trainers_recipe(source);
  Changes changes;
  add_changes({.origin = source.origin, .source = place}, in_long_form(with_our_data_keys(source), source.origin),
              changes);
  for (Change& change : changes) change.entry.line = line_of_key(change.entry.spelling, source);
  soften_saved_defaults(source.values, changes);
  split_betas(changes);
  std::ranges::for_each(changes, give_our_name);
  sort_stably(changes, [](const Change& change) { return change.kind; });
  check_agreement(changes);
  return changes;
}

}  // namespace shardwise
