#include "launch/config/old_spellings.h"

#include "runtime/error.h"

namespace shardwise {
namespace {

// Takes the old key out, and returns its value.
Json replace(Json& section, const std::string& within, const char* old_key, const char* new_key,
             const std::string& origin) {
  if (section.contains(new_key)) {
    refuse("{}: {}{} is the old spelling of {}{}, and both are given. Keep one.", origin, within, old_key, within,
           new_key);
  }
  Json value = section[old_key];
  section.erase(old_key);
  return value;
}

// Values that the Trainer takes for keys which DeepSpeed has too.
void with_trainer_forms(Json& config) {
  for (const char* type : {"bf16", "fp16"}) {
    if (config.value(type, Json()).is_boolean()) config[type] = {{"enabled", config[type]}};
  }
  if (config.value("max_steps", Json()) == -1) config["max_steps"] = nullptr;
  if (config.value("activation_checkpointing", Json()) == true &&
      config.value("gradient_checkpointing", Json()).is_null()) {
    config.erase("activation_checkpointing");
    config["gradient_checkpointing"] = true;
  }
  // YAML reads an unquoted no as false.
  for (const char* key : {"eval_strategy", "save_strategy"}) {
    if (config.value(key, Json()) == false) config[key] = "no";
  }
  const Json kwargs = config.value("lr_scheduler_kwargs", Json());
  if (kwargs.is_string())
    config["lr_scheduler_kwargs"] = parse_json_or_text(kwargs.get<std::string>(), "lr_scheduler_kwargs");
}

}  // namespace

Json with_new_spellings(Json config, const std::string& origin) {
  if (config.contains("bfloat16")) {
    Json section = replace(config, "", "bfloat16", "bf16", origin);
    config["bf16"] = std::move(section);
  }
  for (const auto& [old_key, new_key] :
       {std::pair{"evaluation_strategy", "eval_strategy"}, {"max_seq_length", "max_length"}}) {
    if (!config.contains(old_key)) continue;
    Json value =
        config[old_key].is_null() ? config.value(new_key, Json()) : replace(config, "", old_key, new_key, origin);
    config.erase(old_key);
    config[new_key] = std::move(value);
  }
  with_trainer_forms(config);
  if (config.contains("lora")) {
    // A section without keys would leave no trace. "auto" leaves one, and keeps an earlier layer's value.
    Json& lora = config["lora"];
    if (lora.is_boolean()) lora = {{"enabled", lora}};
    if (lora.is_object()) lora.emplace("enabled", "auto");
  }
  if (!config.contains("zero_optimization")) return config;
  Json& zero = config["zero_optimization"];
  if (zero.is_boolean()) zero = {{"stage", zero == true ? 1 : 0}};
  for (const auto& [old_key, new_key] :
       {std::pair{"cpu_offload", "offload_optimizer"}, {"cpu_offload_param", "offload_param"}}) {
    if (!zero.contains(old_key) || !zero[old_key].is_boolean()) continue;
    const bool offloads = replace(zero, "zero_optimization.", old_key, new_key, origin);
    zero[new_key] = {{"device", offloads ? "cpu" : "none"}};
  }
  return config;
}

}  // namespace shardwise
