#include "launch/config/other_trainers.h"

#include <algorithm>

#include "launch/config/keys.h"
#include "runtime/error.h"

namespace shardwise {
namespace {

struct OtherTrainer {
  const char* name;
  std::vector<std::string> signs;             // A recipe with two of these keys is one of its own.
  std::map<std::string, const char*> advice;  // by its key
};

constexpr const char* not_needed = "remove it, since it changes no result";

OtherTrainer llama_factory() {
  return {
      "LLaMA-Factory",
      {"finetuning_type", "stage", "cutoff_len", "template", "lora_target", "dataset", "plot_loss"},
      {{"adapter_name_or_path", "lora.from"},
       {"additional_target", "lora_modules_to_save"},
       {"cutoff_len", "max_length"},
       {"dataset", "dataset_name, with a file or a hub name in place of a name from dataset_info.json"},
       {"dataset_dir", "a part of the path in dataset_name"},
       {"eval_dataset", "data.eval"},
       {"finetuning_type", "use_peft: true for lora, nothing for full, and a list of patterns in freeze for freeze"},
       {"flash_attn", not_needed},
       {"enable_liger_kernel", not_needed},
       {"lora_rank", "lora_r. State lora_alpha too, which there is twice the rank by default"},
       {"lora_target", "lora_target_modules, as a list. `all` is all-linear"},
       {"max_samples", "dataset_train_split, as in train[:1000]"},
       {"neat_packing", "packing"},
       {"overwrite_cache", not_needed},
       {"plot_loss", "remove it, and run `shardwise report`"},
       {"pref_beta", "beta"},
       {"pref_loss", "loss_type"},
       {"preprocessing_num_workers", not_needed},
       {"quantization_bit", "load_in_4bit: true for 4 bits"},
       {"quantization_method", "remove it. The 4 bits are bitsandbytes' NF4"},
       {"ref_model", "model.reference"},
       {"stage", "task: causal_lm for sft and pt, dpo for dpo, and reward for rm"},
       {"template", "remove it for the model's own template, or give chat_template"},
       {"train_on_prompt", "assistant_only_loss, with the opposite value"},
       {"val_size", "test_split_size"}}};
}

OtherTrainer axolotl() {
  return {"axolotl",
          {"base_model", "sequence_len", "micro_batch_size", "num_epochs", "sample_packing", "val_set_size", "adapter"},
          {{"adapter", "use_peft: true, and for qlora also load_in_4bit: true"},
           {"base_model", "model_name_or_path"},
           {"chat_template", "remove it for the model's own template, or give chatml, llama3 or a template's text"},
           {"dataset_prepared_path", "data.cache_dir"},
           {"datasets", "the same with path, name and split, but without type: the rows show their format"},
           {"eval_batch_size", not_needed},
           {"eval_sample_packing", not_needed},
           {"evals_per_epoch", "eval_steps, as a number of steps or a share of the run"},
           {"flash_attention", not_needed},
           {"lora_model_dir", "lora.from"},
           {"lora_target_linear", "lora_target_modules: all-linear"},
           {"lr_scheduler", "lr_scheduler_type"},
           {"micro_batch_size", "per_device_train_batch_size"},
           {"model_type", not_needed},
           {"num_epochs", "num_train_epochs"},
           {"optimizer", "optim"},
           {"pad_to_sequence_len", not_needed},
           {"revision_of_model", "model_revision"},
           {"rl", "task, which takes dpo"},
           {"rl_beta", "beta"},
           {"sample_packing", "packing"},
           {"saves_per_epoch", "save_strategy: epoch, or save_steps"},
           {"sdp_attention", not_needed},
           {"sequence_len", "max_length"},
           {"special_tokens", "data.add_special_tokens"},
           {"strict", not_needed},
           {"test_datasets", "data.eval"},
           {"tokenizer_config", "data.tokenizer"},
           {"tokenizer_type", not_needed},
           {"tokens", "data.add_special_tokens"},
           {"train_on_inputs", "assistant_only_loss, with the opposite value"},
           {"val_set_size", "test_split_size"},
           {"wandb_entity", "wandb.team"},
           {"wandb_name", "run_name"},
           {"wandb_project", "wandb.project, with report_to: wandb"},
           {"xformers_attention", not_needed}}};
}

}  // namespace

std::string advice_on_script_key(const std::string& key) {
  static const std::map<std::string, const char*> advice{
      {"auto_insert_empty_system_msg", "Remove it. Rows reach the chat template as they are."},
      {"benchmarks", "Remove it, and run those on final/."},
      {"block_size", "Did you mean max_length?"},
      {"callbacks", "Remove it. Callbacks are arguments of shardwise.train in Python."},
      {"dataset_path", "Did you mean dataset_name?"},
      {"lora_rank", "Did you mean lora_r?"},
      {"merge_adapter", "Remove it, and run `shardwise export --merge` on final/."},
      {"merge_adapters", "Remove it, and run `shardwise export --merge` on final/."},
      {"model_id", "Did you mean model_name_or_path?"},
      {"model_name", "Did you mean model_name_or_path?"},
      {"overwrite_hub_revision", "Remove it. An upload always replaces the weights in hub_revision."},
      {"push_to_hub_revision", "Did you mean hub_revision?"},
      {"system_prompt", "Put it into the rows' field `system`, or into chat_template."},
      {"text_column", "Did you mean dataset_text_field?"},
      {"train_file", "Did you mean data.train?"},
      {"truncation_side", "Remove it. Rows are cut at their ends."},
      {"use_unsloth", "Remove it, since it changes no result."},
      {"validation_file", "Did you mean data.eval?"}};
  return advice.contains(key) ? advice.at(key) : "";
}

void refuse_other_trainers_recipe(const Source& source) {
  static const std::vector<OtherTrainer> trainers{llama_factory(), axolotl()};
  for (const OtherTrainer& trainer : trainers) {
    if (std::ranges::count_if(trainer.signs, [&](const std::string& key) { return source.values.contains(key); }) < 2)
      continue;
    std::string lines;
    for (const auto& [key, value] : source.values.items()) {
      const auto advice = trainer.advice.find(key);
      if (advice == trainer.advice.end() && (known_keys().contains(key) || is_section(key))) continue;
      const char* words = advice != trainer.advice.end() ? advice->second : "shardwise has nothing like it";
      lines += fmt::format("\n  {:<26} {}", key, value.is_null() ? "remove it, since it is empty" : words);
    }
    refuse("{}: this is a recipe for {}, and shardwise takes TRL's keys. Change these, and keep the others:{}",
           source.origin, trainer.name, lines);
  }
}

}  // namespace shardwise
