// The arguments of the Hugging Face Trainer and of TRL's SFTTrainer.
#include <fmt/format.h>

#include "launch/config/key_table.h"
#include "launch/config/translate.h"
#include "runtime/io/text.h"
#include "sharding/training/learning_rate.h"

namespace shardwise {
namespace {

using namespace rules;
using enum Affects;

// A YAML reader leaves 2e-5 as text, and so does a JSON file that was converted with it.
ValueRule also_as_text(ValueRule rule) {
  rule.canonical = [plain = rule.canonical](const Json& value) {
    return plain(value.is_string() ? parse_json_or_text(value.get<std::string>(), shown(value)) : value);
  };
  rule.schema = {{"anyOf", {rule.schema, {{"type", "string"}, {"pattern", "^[0-9.eE+-]+$"}}}}};
  return rule;
}

void add_trainer_spellings(KeyTable& keys) {
  keys.topic = "The Trainer's and TRL's names for keys above";
  const auto add = std::bind_front(&KeyTable::add_as, &keys, Role::spelling);
  for (const Spelling& spelling : plain_spellings()) {
    const Key& key = keys.all.at(spelling.ours);
    add(spelling.theirs, std::string(spelling.ours).starts_with("optimizer.") ? also_as_text(key) : ValueRule(key),
        key.affects, fmt::format("`{}`.", spelling.ours), Default{});
  }
  for (const char* name : {"adam_beta1", "adam_beta2"})
    add(name, at_least(0, 1), results, "The two values of `optimizer.params.betas`.", Default{});
  add("use_peft", flag(), results,
      "`lora.enabled`, with TRL's defaults: rank 16, alpha 32, dropout 0.05, and the query and value projections.",
      Default{});
  add("load_in_4bit", flag(), results, "True is a `quantization` of `nf4`.", Default{});
  add("gradient_checkpointing", flag(), execution, "True is a `recompute.level` of 4.", Default{});
  add("use_cpu", flag(), execution, "True is a `device` of `cpu`.", Default{});
  add("train_sampling_strategy", choice({"random", "sequential", "group_by_length"}), results,
      "`sequential` switches `data.shuffle` off. Nothing is padded, so `group_by_length` is `random`.", Default{});
  add("test_split_size",
      either(positive(1), whole(1, int64_t{1} << 32), "it must be a share below 1, or a number of rows."), results,
      "`data.eval_fraction`, or as a whole number `data.eval_samples`.", Default{});
  for (const char* name : {"datasets", "dataset_mixture", "dataset_mixer", "dataset_splits", "dataset_configs"})
    add(name, anything(), results, "[Lists of data sets](trainer.md#lists-of-data-sets), which become `data.train`.",
        Default{});
  keys.add("eos_token", text("it must be a token."), tokens, "The `eos_token` of `data.add_special_tokens`.");
  keys.add("max_length", whole(2, 1 << 24), results,
           "The tokens at which a row is cut. The last is only a target, so `data.sequence_length` becomes at most one "
           "less. For a stream of text it is that key's value.");
}

void add_trainer_schedule(KeyTable& keys) {
  keys.topic = "The Trainer's learning rate schedule";
  const std::vector<std::string> types(trainer_schedule_names.begin(), trainer_schedule_names.end());
  const ValueRule steps = whole(0, int64_t{1} << 32);
  const ValueRule ramp = choice({"linear", "cosine", "1-sqrt"});
  keys.add("lr_scheduler_type", choice(types), results, fmt::format("In place of `scheduler`: {}.", listed(types)),
           described("`linear` in a Trainer recipe, and with `learning_rate` or `warmup_steps`"));
  keys.add("warmup_steps", either(steps, positive(1), "it must be a whole number, or a share of the run below 1."),
           results,
           R"(The steps of the warm-up, or below 1 their share of the run. It also fills in a `scheduler`'s `"auto"`.)",
           is(0));
  keys.add_as(Role::spelling, "warmup_ratio", at_least(0, 1), results, "The warm-up as a share of the run.");
  const auto add = [&](const char* name, const ValueRule& rule, const char* meaning, const Default& value = {}) {
    keys.add(std::string("lr_scheduler_kwargs.") + name, rule, results, meaning, value);
  };
  add("num_cycles", at_least(0), "The periods of a cosine schedule.", described("0.5, but 1 with restarts"));
  add("min_lr", also_as_text(at_least(0)), "The last learning rate of the two `min_lr` schedules.");
  add("min_lr_rate", between(0, 1), "`min_lr` as a share of the peak.");
  add("warmup_lr_rate", between(0, 1), "The share of the peak at which `cosine_warmup_with_min_lr` starts.");
  add("lr_end", also_as_text(at_least(0)), "The last learning rate of `polynomial`.", is(1e-7));
  add("power", positive(), "The exponent of `polynomial`.", is(1));
  add("timescale", positive(), "The time scale of `inverse_sqrt`.", described("the warm-up, or 10,000 without one"));
  add("num_decay_steps", steps, "The steps of the decay in `warmup_stable_decay`.");
  add("num_stable_steps", steps, "Its steps at the peak rate.", described("all that are left"));
  add("min_lr_ratio", between(0, 1), "The share of the peak at which `warmup_stable_decay` starts and ends.", is(0));
  add("warmup_type", ramp, "The shape of its warm-up: `linear`, `cosine` or `1-sqrt`.", is("linear"));
  add("decay_type", ramp, "The shape of its decay, with the same choices.", is("cosine"));
}

void add_trainer_loop(KeyTable& keys) {
  keys.topic = "The Trainer's other arguments";
  const ValueRule name = text("it must be a name.");
  keys.add("deepspeed",
           either(a_path(), any_object(""), "it must be the path of a DeepSpeed config, or one in braces."), execution,
           R"(A DeepSpeed config. The other keys fill in its `"auto"` values, and must agree with the rest.)");
  std::vector<std::string> optimizers;
  for (const auto& [theirs, ours] : trainer_optimizers()) optimizers.push_back(theirs);
  ValueRule optimizer = choice(optimizers);
  optimizer.demand = fmt::format("shardwise has only {}.", listed(optimizers, "and"));
  keys.add("optim", optimizer, results, fmt::format("In place of `optimizer.type`: {}.", listed(optimizers)));
  keys.add("eval_strategy", choice({"no", "steps", "epoch"}), execution,
           "`steps` evaluates every `eval_steps`, or else `logging_steps`, and `epoch` after each step in which an "
           "epoch ends. Both evaluate after the last step too. `no` never does.");
  keys.add("save_strategy", choice({"no", "steps", "epoch", "best"}), execution,
           "`steps` saves every `save_steps`, `epoch` as above, `best` after each evaluation with a new best result, "
           "and `no` only by time or on a signal.",
           described("`steps`"));
  keys.add("load_best_model_at_end", flag(), execution,
           "Saves and keeps the checkpoint with the best evaluation, and writes `final/` from it.", is(false));
  keys.add("metric_for_best_model", name, execution,
           "Any figure of an evaluation, such as `eval_accuracy`, or `eval_NAME_loss` for one of several sets.",
           is("eval_loss"));
  keys.add("greater_is_better", flag(), execution, "Whether the best value of that figure is the highest.",
           described("true unless its name ends with `loss`"));
  ValueRule service =
      choice({"none", "all", "tensorboard", "wandb", "mlflow", "trackio", "azure_ml", "clearml", "codecarbon",
              "comet_ml", "dagshub", "dvclive", "flyte", "kubeflow", "neptune", "swanlab"});
  keys.add("report_to",
           either(service, list_of(service, 0, SIZE_MAX),
                  "it must be none, tensorboard, wandb, mlflow, trackio, or a list of them."),
           execution,
           "`tensorboard`, `wandb`, `mlflow` or `trackio`, or a list of [them](monitoring.md). `all` is `tensorboard`. "
           "The Trainer's other services are listed as having no effect.");
  keys.add("logging_dir", a_path(), one_host, "The folder for those events.", described("`runs` in `output_dir`"));
  keys.add("run_name", name, one_host, "The run's name in W&B, MLflow and trackio.", described("that of `output_dir`"));
  keys.add("project", name, execution, "The project in W&B and trackio.", described("`shardwise`"));
  keys.add("push_to_hub", flag(), execution, "[Uploads `final/`](trainer.md#uploading) with a model card.",
           described("false"));
  keys.add("hub_model_id", name, execution, "The repository for that.", described("the name of `output_dir`"));
  keys.add("hub_private_repo", flag(), execution, "Whether a new repository is private.", described("true"));
  keys.add("hub_revision", name, execution, "The branch to upload to.", described("`main`"));
  keys.add("hub_token", any_text(), one_host, "The token for the upload. It is written to no file.",
           described("that of `hf auth login`"));
  keys.add("max_prompt_length", whole(1, 1 << 24), tokens,
           "In DPO, a longer prompt keeps only this many tokens at its end.");
}

void add_idle_trainer_keys(KeyTable& keys) {
  keys.topic = "The Trainer's and TRL's arguments without effect";
  keys.add_without_effect("", {"accelerator_config",
                               "activation_checkpointing_kwargs",
                               "activation_offloading",
                               "attn_implementation",
                               "auto_find_batch_size",
                               "batch_eval_metrics",
                               "bf16_full_eval",
                               "bnb_4bit_quant_storage",
                               "dataloader_in_order",
                               "dataloader_multiprocessing_context",
                               "dataloader_num_workers",
                               "dataloader_persistent_workers",
                               "dataloader_pin_memory",
                               "dataloader_prefetch_factor",
                               "dataset_num_proc",
                               "dataset_streaming",
                               "ddp_backend",
                               "ddp_broadcast_buffers",
                               "ddp_bucket_cap_mb",
                               "ddp_find_unused_parameters",
                               "ddp_static_graph",
                               "ddp_timeout",
                               "debug",
                               "disable_tqdm",
                               "do_eval",
                               "do_train",
                               "enable_jit_checkpoint",
                               "eval_accumulation_steps",
                               "eval_do_concat_batches",
                               "eval_packing",
                               "eval_use_gather_object",
                               "fp16_backend",
                               "fp16_full_eval",
                               "fp16_opt_level",
                               "fsdp",
                               "fsdp_config",
                               "full_determinism",
                               "gradient_checkpointing_kwargs",
                               "half_precision_backend"});
  keys.add_without_effect("", {"hub_always_push",
                               "hub_strategy",
                               "ignore_bias_buffers",
                               "include_for_metrics",
                               "include_num_input_tokens_seen",
                               "include_tokens_per_second",
                               "label_names",
                               "length_column_name",
                               "liger_kernel_config",
                               "local_rank",
                               "log_level_replica",
                               "log_on_each_node",
                               "logging_first_step",
                               "logging_nan_inf_filter",
                               "logging_strategy",
                               "overwrite_output_dir",
                               "pad_to_multiple_of",
                               "padding_free",
                               "per_device_eval_batch_size",
                               "prediction_loss_only",
                               "remove_unused_columns",
                               "restore_callback_states_from_checkpoint",
                               "save_on_each_node",
                               "save_only_model",
                               "save_safetensors",
                               "shuffle_dataset",
                               "skip_memory_metrics",
                               "torch_compile",
                               "torch_compile_backend",
                               "torch_compile_mode",
                               "torch_empty_cache_steps",
                               "trackio_bucket_id",
                               "trackio_space_id",
                               "trackio_static_space_id",
                               "use_bnb_nested_quant",
                               "use_cache",
                               "use_liger",
                               "use_liger_kernel",
                               "streaming",
                               "preprocessing_num_workers",
                               "use_flash_attention_2",
                               "cache_dir",
                               "num_of_sequences",
                               "chars_per_token",
                               "dataset_batch_size",
                               "use_logits_to_keep"});
  keys.add_without_effect("",
                          {"discopop_tau", "f_alpha_divergence_coef", "group_by_length", "precompute_ref_batch_size",
                           "precompute_ref_log_probs", "ref_model_mixup_alpha", "ref_model_sync_steps"});
}

void add_refused_trainer_keys(KeyTable& keys) {
  keys.topic = "The Trainer's and TRL's arguments that are refused";
  keys.add_unsupported(
      "", {"do_predict", "ignore_data_skip", "load_in_8bit", "ld_alpha", "max_completion_length", "model_init_kwargs",
           "neftune_noise_alpha", "optim_args", "optim_target_modules", "parallelism_config", "router_aux_loss_coef",
           "sync_ref_model", "use_dora", "use_weighting"});
  ValueRule preparation = record(
      {{"add_special_tokens", flag()}, {"append_concat_token", flag()}, {"skip_prepare_dataset", exactly(false)}});
  preparation.demand = "shardwise always prepares the rows, and takes rows of input_ids as they are. Remove it.";
  keys.add_as(Role::inert, "dataset_kwargs", preparation, execution,
              "Accepted only with the members that TRL ignores too.");
  keys.add_fixed("average_tokens_across_devices", true, "the loss is always the mean over all ranks' targets.");
  keys.add_fixed("eval_delay", 0, "evaluations begin with the first of eval_steps.");
  keys.add_fixed("f_divergence_type", "reverse_kl", "DPO has only that divergence here.");
  keys.add_fixed("label_smoothing", 0, "shardwise has no label smoothing.");
  keys.add_fixed("label_smoothing_factor", 0, "shardwise has no label smoothing.");
  keys.add_fixed("truncation_mode", "keep_start", "rows are cut at their ends.");
  keys.add_fixed("bnb_4bit_quant_type", "nf4", "shardwise has only NF4.");
}

}  // namespace

void add_trainer_keys(KeyTable& keys) {
  for (const auto add :
       {add_trainer_loop, add_trainer_spellings, add_trainer_schedule, add_idle_trainer_keys, add_refused_trainer_keys})
    add(keys);
}

}  // namespace shardwise
