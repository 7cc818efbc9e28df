#include "launch/config/trainer_names.h"

#include <array>

namespace shardwise {
namespace {

// PEFT's default for each family, by the names of its layers.
constexpr const char* query_and_value = R"(.*\.(q_proj|v_proj|qkv_proj|query_key_value|c_attn|query|value))";

void apply_betas(Config& config) {
  constexpr const char* key = "optimizer.params.betas";
  const std::array names{"adam_beta1", "adam_beta2"};
  Json betas = config.peek<Json>(key).value_or(default_of(key));
  const char* given = nullptr;
  for (size_t index = 0; index < names.size(); ++index) {
    const std::optional<Json> beta = config.peek<Json>(names.at(index));
    if (!beta) continue;
    if (given == nullptr || betas[index] != *beta) given = names.at(index);
    betas[index] = *beta;
    config.note_use(names.at(index));
  }
  if (given != nullptr) config.fill(key, betas, given);
}

// A flag that stands for one value of a key. False only rules that value out.
void apply_flag(Config& config, const char* theirs, const char* ours, const Json& value) {
  const std::optional<bool> flag = config.peek<bool>(theirs);
  if (flag == true) config.fill(ours, value, theirs);
  if (flag == false && config.peek<Json>(ours) == value) config.reject_both(theirs, ours);
  config.note_use(theirs);
}

}  // namespace

const std::vector<Spelling>& trainer_spellings() {
  static const std::vector<Spelling> all{{"model_name_or_path", "model.from"},
                                         {"dataset_name", "data.train"},
                                         {"dataset_text_field", "data.columns.text"},
                                         {"chat_template_path", "data.chat_template"},
                                         {"per_device_train_batch_size", "train_micro_batch_size_per_gpu"},
                                         {"learning_rate", "optimizer.params.lr"},
                                         {"weight_decay", "optimizer.params.weight_decay"},
                                         {"adam_epsilon", "optimizer.params.eps"},
                                         {"max_grad_norm", "gradient_clipping"},
                                         {"lora_r", "lora.r", true, 16},
                                         {"lora_alpha", "lora.lora_alpha", true, 32},
                                         {"lora_dropout", "lora.lora_dropout", true, 0.05},
                                         {"lora_target_modules", "lora.target_modules", true},
                                         {"lora_modules_to_save", "lora.modules_to_save", true},
                                         {"use_rslora", "lora.use_rslora", true}};
  return all;
}

void apply_trainer_names(Config& config) {
  const bool uses_peft = config.peek<bool>("use_peft") == true;
  for (const Spelling& spelling : trainer_spellings()) {
    const std::optional<Json> value = config.peek<Json>(spelling.theirs);
    // TRL's default text field says nothing about the rows' format.
    if ((spelling.needs_peft && !uses_peft) || (value == "text" && spelling.ours == std::string("data.columns.text")))
      continue;
    if (value) config.fill(spelling.ours, *value, spelling.theirs);
    if (!spelling.peft_default.is_null() && !config.peek<Json>(spelling.ours))
      config.fill(spelling.ours, spelling.peft_default, "use_peft");
  }
  if (uses_peft && !config.peek<Json>("lora.target_modules"))
    config.fill("lora.target_modules", query_and_value, "use_peft");
  apply_betas(config);
  apply_flag(config, "use_peft", "lora.enabled", true);
  apply_flag(config, "load_in_4bit", "quantization", "nf4");
  apply_flag(config, "gradient_checkpointing", "recompute.level", 4);
  apply_flag(config, "use_cpu", "device", "cpu");

  // A saved config has both, with 0 in the one that is not used.
  if (const Json share = config.peek<Json>("warmup_ratio").value_or(0); share > 0) {
    if (config.peek<Json>("warmup_steps") == 0) config.remove("warmup_steps");
    config.fill("warmup_steps", share, "warmup_ratio");
  }
  for (const char* key : {"warmup_ratio", "optim", "deepspeed"}) config.note_use(key);
  const auto rate = config.peek<Json>("learning_rate");
  constexpr const char* peak = "scheduler.params.warmup_max_lr";
  if (rate && config.peek<Json>(peak).value_or(*rate) != *rate) config.reject_both("learning_rate", peak);
}

}  // namespace shardwise
