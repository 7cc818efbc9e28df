#include "launch/config/defaults.h"

#include <fmt/format.h>

#include <algorithm>
#include <set>

#include "launch/config/keys.h"
#include "launch/config/translate.h"
#include "runtime/io/text.h"

namespace shardwise {
namespace {

// PEFT's default for each family, by the names of its layers.
constexpr const char* query_and_value = R"(.*\.(q_proj|v_proj|qkv_proj|query_key_value|c_attn|query|value))";

bool was_spelt(const Entry& entry, const std::string& name) {
  return entry.is_stated() && (entry.spelling == name || std::ranges::count(entry.earlier_spellings, name) > 0);
}

bool has_stated(const Entries& entries, const std::string& section) {
  return std::ranges::any_of(entries,
                             [&](const auto& item) { return lies_in(item.first, section) && item.second.is_stated(); });
}

// The later of `optim` and optimizer.type wins. The Trainer always writes some kind of AdamW, which yields to a
// DeepSpeed file as it does there.
void settle_optimizer_type(Entries& entries) {
  Entry& optim = entries["optim"];
  Entry& type = entries["optimizer.type"];
  if (!optim.value.is_string()) return;
  const std::string ours = trainer_optimizers().at(optim.value);
  if (type.value == ours || (ours == "AdamW" && type.value == "Adam")) return;
  const bool is_beside = type.source == optim.source || !type.fixed_by.empty();
  if (type.is_stated() && is_beside && ours != "AdamW") optim.reject_beside(type);
  if (type.is_stated() && (is_beside || type.source > optim.source)) return;
  type = {type.key, ours, optim.origin, optim.spelling, optim.source};
}

// TRL tells its trainers apart by the command, so a recipe does not name its task. Most with a `beta` are for DPO.
void settle_task_of_recipe(Entries& entries) {
  const Entry& beta = entries["beta"];
  if (!beta.is_stated() || entries["task"].is_stated() || !was_spelt(entries["model.from"], "model_name_or_path"))
    return;
  const std::string names =
      lowercase(beta.origin + json_text(entries["output_dir"].value) + json_text(entries["hub_model_id"].value));
  for (const char* other : {"orpo", "cpo", "simpo", "kto", "bco"}) {
    if (names.find(other) != std::string::npos)
      beta.reject(fmt::format("the recipe's names suggest {}, which shardwise does not have. For DPO, set task to dpo.",
                              other));
  }
  entries["task"] = {"task", "dpo", beta.origin, "beta", beta.source};
}

void join_betas(Entries& entries) {
  Entry& betas = entries["optimizer.params.betas"];
  Json values = default_of("optimizer.params.betas");
  // The Trainer gives Lion the betas of Adam.
  if (const Entry& type = entries["optimizer.type"]; type.value == "Lion" && type.spelling != "optim") values[1] = 0.99;
  for (const std::string key : {first_beta_key, second_beta_key}) {
    const auto beta = entries.extract(key);
    if (!beta || !beta.mapped().is_stated()) continue;
    values[key == first_beta_key ? 0 : 1] = beta.mapped().value;
    betas = beta.mapped();
  }
  betas.key = "optimizer.params.betas";
  betas.value = values;
}

// The defaults that depend on other settings, and that replace those in the table of keys.
Json dependent_defaults(Entries& entries) {
  Json defaults = Json::object();
  const bool is_recipe = was_spelt(entries["model.from"], "model_name_or_path");
  if (is_recipe) defaults = {{"num_train_epochs", 3}, {"save_total_limit", 0}, {"data.join_text", false}};
  // The first name under which the rate is given decides, so that overriding the rate never changes its schedule.
  const Entry& rate = entries["optimizer.params.lr"];
  const std::string& first_name = rate.earlier_spellings.empty() ? rate.spelling : rate.earlier_spellings.front();
  if (is_recipe || (rate.is_stated() && first_name == "learning_rate") || entries["warmup_steps"].is_stated())
    defaults["lr_scheduler_type"] = "linear";
  if (const Entry& lora = entries["lora.enabled"]; was_spelt(lora, "use_peft")) {
    defaults.update({{"lora.r", 16},
                     {"lora.lora_alpha", 32},
                     {"lora.lora_dropout", 0.05},
                     {"lora.target_modules", query_and_value}});
  }
  const bool is_muon = entries["optimizer.type"].value == "Muon";
  if (is_muon) defaults["optimizer.params.lr"] = 1e-3;
  defaults.update({{"optimizer.params.momentum", is_muon ? 0.95 : 0}, {"optimizer.params.nesterov", is_muon}});
  if (const Json& task = entries["task"].value; task == "dpo" || task == "reward")
    defaults.update({{"optimizer.params.lr", task == "dpo" ? 1e-6 : 1e-4}, {"disable_dropout", true}});
  if (entries["lora.enabled"].is_auto) defaults["lora.enabled"] = true;
  if (entries["scheduler.params.warmup_num_steps"].is_auto) defaults["scheduler.params.warmup_num_steps"] = 0;
  const bool decouples =
      entries["optimizer.type"].value != "Adam" || entries["optimizer.params.adam_w_mode"].value != false;
  if (entries["optimizer.params.torch_adam"].value == true && decouples &&
      !entries["optimizer.params.weight_decay"].is_auto)
    defaults["optimizer.params.weight_decay"] = 0.01;
  defaults["lr_scheduler_kwargs.num_cycles"] = entries["lr_scheduler_type"].value == "cosine_with_restarts" ? 1 : 0.5;
  return defaults;
}

void make_idle(Entries& entries, const std::string& section, const std::set<std::string>& but = {}) {
  for (auto& [key, entry] : entries) {
    if (lies_in(key, section) && !but.contains(key.substr(key.rfind('.') + 1))) entry.is_idle = true;
  }
}

// The same for keys that belong to other values of `choice`. A later source may make another choice and leave them
// behind, but one that is stated beside the choice or after it is a mistake.
void make_idle_by(Entries& entries, const Entry& choice, const std::string& section,
                  const std::set<std::string>& but = {}) {
  for (const auto& [key, entry] : entries) {
    if (!lies_in(key, section) || but.contains(key.substr(key.rfind('.') + 1))) continue;
    if (entry.is_stated() && entry.source >= choice.source && entry.value != default_of(key) &&
        known_keys().at(key).role == Role::setting) {
      entry.reject(choice.value.is_null() ? fmt::format("that needs a value in {}.", choice.key)
                                          : fmt::format("the {} {} has no use for it. Remove it, or choose another {}.",
                                                        choice.key, shown(choice.value), choice.key));
    }
  }
  make_idle(entries, section, but);
}

std::set<std::string> arguments_of_schedule(const std::string& type) {
  if (type == "polynomial") return {"lr_end", "power"};
  if (type == "inverse_sqrt") return {"timescale"};
  if (type == "cosine_with_min_lr") return {"num_cycles", "min_lr", "min_lr_rate"};
  if (type == "cosine_warmup_with_min_lr") return {"num_cycles", "min_lr", "min_lr_rate", "warmup_lr_rate"};
  if (type == "warmup_stable_decay")
    return {"num_cycles", "num_decay_steps", "num_stable_steps", "min_lr_ratio", "warmup_type", "decay_type"};
  return type.starts_with("cosine") ? std::set<std::string>{"num_cycles"} : std::set<std::string>{};
}

std::set<std::string> arguments_of_optimizer(const std::string& type) {
  std::set<std::string> used{"lr", "weight_decay"};
  if (type != "SGD") used.insert("betas");
  if (type != "SGD" && type != "Lion") used.insert({"eps", "bias_correction", "torch_adam"});
  if (type == "Adam") used.insert("adam_w_mode");
  if (type == "SGD" || type == "Muon") used.insert({"momentum", "nesterov"});
  if (type == "Muon") used.insert({"ns_steps", "adjust_lr_fn", "adam_lr"});
  return used;
}

void settle_schedule(Entries& entries) {
  const Entry& deepspeed_type = entries["scheduler.type"];
  Entry& trainer_type = entries["lr_scheduler_type"];
  if (!has_stated(entries, "scheduler")) {
    make_idle(entries, "scheduler");
    const std::string type = trainer_type.value.is_string() ? trainer_type.value.get<std::string>() : "";
    make_idle_by(entries, trainer_type, "lr_scheduler_kwargs", arguments_of_schedule(type));
    if (const Entry& warmup = entries["warmup_steps"];
        type == "constant" && warmup.value != 0 && warmup.is_stated() && warmup.source >= trainer_type.source)
      warmup.reject(
          R"(the lr_scheduler_type "constant" has no warm-up. Set that to constant_with_warmup, or remove this key.)");
    if (type.empty() || type == "constant") make_idle(entries, "warmup_steps");
    return;
  }
  if (!deepspeed_type.is_stated())
    deepspeed_type.reject("a scheduler needs one: WarmupLR, WarmupDecayLR or WarmupCosineLR.");
  if (trainer_type.is_stated()) trainer_type.reject_beside(deepspeed_type);
  trainer_type.is_idle = true;
  make_idle_by(entries, deepspeed_type, "lr_scheduler_kwargs");
  std::set<std::string> used{"warmup_num_steps", "warmup_type"};
  if (deepspeed_type.value != "WarmupLR") used.insert("total_num_steps");
  if (deepspeed_type.value == "WarmupCosineLR") {
    used.insert({"warmup_min_ratio", "cos_min_ratio"});
  } else {
    used.insert("warmup_min_lr");
  }
  make_idle_by(entries, deepspeed_type, "scheduler.params", used);
}

// TRL passes over lora_r and its like without use_peft, and then trains the whole model.
void check_lora_is_decided(Entries& entries) {
  if (!entries["lora.enabled"].value.is_null()) return;
  for (const auto& [key, entry] : entries) {
    if (lies_in(key, "lora") && entry.is_stated() && entry.spelling != key && key != "lora.task_type")
      entry.reject("LoRA is not switched on. Set use_peft to true, or to false to train the whole model.");
  }
}

void mark_idle_keys(Entries& entries) {
  settle_schedule(entries);
  check_lora_is_decided(entries);
  const Entry& task = entries["task"];
  if (task.value != "dpo") {
    for (const char* key : {"beta", "loss_weights", "max_prompt_length", "model.reference"})
      make_idle_by(entries, task, key);
  }
  if (task.value != "reward") make_idle_by(entries, task, "center_rewards_coefficient");
  const Entry& optimizer = entries["optimizer.type"];
  make_idle_by(entries, optimizer, "optimizer.params", arguments_of_optimizer(optimizer.value));
  if (optimizer.value == "AdamW8bit") make_idle(entries, "bf16.bf16_optimizer_states");
  if (entries["max_steps"].is_stated()) make_idle(entries, "num_train_epochs");
  if (entries["fp16.loss_scale"].value > 0) make_idle(entries, "fp16", {"enabled", "loss_scale"});
  if (const Json& strategy = entries["save_strategy"].value; !strategy.is_null() && strategy != "steps")
    make_idle(entries, "save_steps");
  if (entries["eval_strategy"].value == "epoch") make_idle(entries, "eval_steps");
  if (entries["push_to_hub"].value != true) {
    for (const char* key : {"hub_model_id", "hub_private_repo", "hub_revision", "hub_token"}) make_idle(entries, key);
  }
  for (const char* monitor : {"tensorboard", "csv_monitor"}) {
    if (entries[std::string(monitor) + ".enabled"].value != true) make_idle(entries, monitor, {"enabled"});
  }
}

}  // namespace

Entries with_defaults(Entries entries, const Json& kept) {
  settle_optimizer_type(entries);
  settle_task_of_recipe(entries);
  join_betas(entries);
  Json defaults = dependent_defaults(entries);
  defaults.update(kept);
  for (const auto& [key, rule] : known_keys()) {
    if (rule.role == Role::spelling) continue;
    Entry& entry = entries[key];
    entry.key = key;
    if (entry.value.is_null()) entry.value = defaults.contains(key) ? defaults[key] : default_of(key);
    entry.is_idle = entry.is_idle || rule.role == Role::inert;
  }
  mark_idle_keys(entries);
  return entries;
}

}  // namespace shardwise
