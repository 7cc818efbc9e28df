// What a run's configs ask for, with every default filled in. It does not change once it is built.
//
//   sources.h    parses each file and each --set
//   translate.h  gives each source's keys our names
//   merge.h      lays the sources over each other
//   defaults.h   fills in the rest
//
// docs/keys.md says what each member means.
#pragma once

#include <array>
#include <memory>
#include <string>
#include <vector>

#include "launch/config/setting.h"
#include "launch/config/sources.h"
#include "models/hf/config_file.h"

namespace shardwise {

struct SettingsSection {
  std::shared_ptr<const Entries> entries;
};

struct ModelSettings : SettingsSection {
  // The keys that override its config.json.
  ModelOverrides overrides() const;

  Setting<std::string> from{*entries, "model.from"};
  Setting<std::string> revision{*entries, "model_revision"};
  Setting<std::string> backend{*entries, "model.backend"};
  Setting<bool> trust_remote_code{*entries, "model.trust_remote_code"};
  Setting<std::string> base{*entries, "model.base"};
  Setting<bool> allow_other_base{*entries, "model.allow_other_base"};
  Setting<std::vector<std::string>> ignore_weights{*entries, "model.ignore_weights"};
};

struct TaskSettings : SettingsSection {
  Setting<std::string> name{*entries, "task"};
  Setting<double> beta{*entries, "beta"};
  Setting<std::vector<std::string>> loss_type{*entries, "loss_type"};
  Setting<std::vector<double>> loss_weights{*entries, "loss_weights"};
  Setting<std::string> reference{*entries, "model.reference"};
  Setting<double> centering{*entries, "center_rewards_coefficient"};
  Setting<int64_t> num_labels{*entries, "num_labels"};
  Setting<std::string> pad_token{*entries, "pad_token"};
  Setting<bool> disable_dropout{*entries, "disable_dropout"};
};

struct DataSettings : SettingsSection {
  // From our name for a field to the files' name.
  std::map<std::string, std::string> columns() const;

  // Whether a part of the training set is held out, and the key that says so.
  bool holds_out() const { return eval_fraction.has_value() || eval_samples.has_value(); }
  const Entry& holding_key() const { return eval_samples.has_value() ? eval_samples.entry() : eval_fraction.entry(); }

  Setting<Json> train{*entries, "data.train"};
  Setting<Json> eval{*entries, "data.eval"};
  Setting<double> eval_fraction{*entries, "data.eval_fraction"};
  Setting<int64_t> eval_samples{*entries, "data.eval_samples"};
  Setting<std::string> config{*entries, "dataset_config"};
  Setting<std::string> train_split{*entries, "dataset_train_split"};
  Setting<std::string> test_split{*entries, "dataset_test_split"};
  Setting<int64_t> fraction_seed{*entries, "data.fraction_seed"};
  Setting<bool> packing{*entries, "packing"};
  Setting<int64_t> max_prompt_length{*entries, "max_prompt_length"};
  Setting<std::string> eval_overlap{*entries, "data.eval_overlap"};
  Setting<int64_t> max_eval_samples{*entries, "data.max_eval_samples"};
  Setting<int64_t> max_answer_length{*entries, "data.max_answer_length"};
  Setting<int64_t> sequence_length{*entries, "data.sequence_length"};
  Setting<int64_t> max_length{*entries, "max_length"};
  Setting<bool> join_text{*entries, "data.join_text"};
  Setting<bool> keep_tail{*entries, "data.keep_tail"};
  Setting<bool> shuffle{*entries, "data.shuffle"};
  Setting<int64_t> seed{*entries, "data.seed"};
  Setting<std::string> tokenizer{*entries, "data.tokenizer"};
  Setting<Json> add_special_tokens{*entries, "data.add_special_tokens"};
  Setting<std::string> eos_token{*entries, "eos_token"};
  Setting<std::string> format{*entries, "data.format"};
  Setting<std::string> chat_template{*entries, "data.chat_template"};
  Setting<std::string> chat_date{*entries, "data.chat_date"};
  Setting<bool> require_end_token{*entries, "data.require_end_token"};
  Setting<Json> roles{*entries, "data.roles"};
  Setting<std::vector<std::string>> ignore_fields{*entries, "data.ignore_fields"};
  Setting<bool> assistant_only_loss{*entries, "assistant_only_loss"};
  Setting<bool> completion_only_loss{*entries, "completion_only_loss"};
  Setting<std::string> cache_dir{*entries, "data.cache_dir"};
  Setting<int64_t> cache_limit{*entries, "data.cache_limit"};
};

struct TuningSettings : SettingsSection {
  Setting<std::vector<std::string>> freeze{*entries, "freeze"};
  Setting<std::string> quantization{*entries, "quantization"};
  Setting<bool> lora{*entries, "lora.enabled"};
  Setting<std::string> from{*entries, "lora.from"};
  Setting<int64_t> r{*entries, "lora.r"};
  Setting<double> alpha{*entries, "lora.lora_alpha"};
  Setting<bool> use_rslora{*entries, "lora.use_rslora"};
  Setting<double> dropout{*entries, "lora.lora_dropout"};
  Setting<Json> target_modules{*entries, "lora.target_modules"};
  Setting<std::vector<std::string>> target_parameters{*entries, "lora.target_parameters"};
  Setting<std::vector<std::string>> modules_to_save{*entries, "lora.modules_to_save"};
  Setting<std::string> task_type{*entries, "lora.task_type"};
  Setting<bool> allow_changed_base{*entries, "lora.allow_changed_base"};
};

struct BatchSettings : SettingsSection {
  Setting<int64_t> total{*entries, "train_batch_size"};
  Setting<int64_t> micro{*entries, "train_micro_batch_size_per_gpu"};
  Setting<int64_t> accumulation{*entries, "gradient_accumulation_steps"};
  Setting<int64_t> tokens{*entries, "micro_batch_tokens"};
  Setting<Json> wave{*entries, "accumulation_wave"};
};

struct OptimizerSettings : SettingsSection {
  Setting<std::string> type{*entries, "optimizer.type"};
  Setting<double> lr{*entries, "optimizer.params.lr"};
  Setting<std::array<double, 2>> betas{*entries, "optimizer.params.betas"};
  Setting<double> eps{*entries, "optimizer.params.eps"};
  Setting<double> weight_decay{*entries, "optimizer.params.weight_decay"};
  Setting<bool> adam_w_mode{*entries, "optimizer.params.adam_w_mode"};
  Setting<bool> bias_correction{*entries, "optimizer.params.bias_correction"};
  Setting<double> momentum{*entries, "optimizer.params.momentum"};
  Setting<bool> nesterov{*entries, "optimizer.params.nesterov"};
  Setting<int64_t> ns_steps{*entries, "optimizer.params.ns_steps"};
  Setting<std::string> adjust_lr_fn{*entries, "optimizer.params.adjust_lr_fn"};
  Setting<double> adam_lr{*entries, "optimizer.params.adam_lr"};
  Setting<Json> groups{*entries, "optimizer.groups"};
  Setting<double> gradient_clipping{*entries, "gradient_clipping"};
  Setting<int64_t> max_skipped_steps{*entries, "max_skipped_steps"};
};

struct DeepSpeedScheduleSettings : SettingsSection {
  Setting<std::string> type{*entries, "scheduler.type"};
  Setting<int64_t> warmup_num_steps{*entries, "scheduler.params.warmup_num_steps"};
  Setting<std::string> warmup_type{*entries, "scheduler.params.warmup_type"};
  Setting<double> warmup_min_lr{*entries, "scheduler.params.warmup_min_lr"};
  Setting<double> warmup_min_ratio{*entries, "scheduler.params.warmup_min_ratio"};
  Setting<double> cos_min_ratio{*entries, "scheduler.params.cos_min_ratio"};
  Setting<int64_t> total_num_steps{*entries, "scheduler.params.total_num_steps"};
};

struct TrainerScheduleSettings : SettingsSection {
  Setting<std::string> type{*entries, "lr_scheduler_type"};
  Setting<double> warmup_steps{*entries, "warmup_steps"};
  Setting<double> num_cycles{*entries, "lr_scheduler_kwargs.num_cycles"};
  Setting<double> min_lr{*entries, "lr_scheduler_kwargs.min_lr"};
  Setting<double> min_lr_rate{*entries, "lr_scheduler_kwargs.min_lr_rate"};
  Setting<double> warmup_lr_rate{*entries, "lr_scheduler_kwargs.warmup_lr_rate"};
  Setting<double> lr_end{*entries, "lr_scheduler_kwargs.lr_end"};
  Setting<double> power{*entries, "lr_scheduler_kwargs.power"};
  Setting<double> timescale{*entries, "lr_scheduler_kwargs.timescale"};
  Setting<double> num_decay_steps{*entries, "lr_scheduler_kwargs.num_decay_steps"};
  Setting<double> num_stable_steps{*entries, "lr_scheduler_kwargs.num_stable_steps"};
  Setting<double> min_lr_ratio{*entries, "lr_scheduler_kwargs.min_lr_ratio"};
  Setting<std::string> warmup_type{*entries, "lr_scheduler_kwargs.warmup_type"};
  Setting<std::string> decay_type{*entries, "lr_scheduler_kwargs.decay_type"};
};

struct PrecisionSettings : SettingsSection {
  Setting<bool> bf16{*entries, "bf16.enabled"};
  Setting<bool> bf16_master_weights{*entries, "bf16.bf16_master_weights_and_grads"};
  Setting<bool> bf16_moments{*entries, "bf16.bf16_optimizer_states"};
  Setting<bool> fp16{*entries, "fp16.enabled"};
  Setting<double> loss_scale{*entries, "fp16.loss_scale"};
  Setting<int64_t> initial_scale_power{*entries, "fp16.initial_scale_power"};
  Setting<int64_t> loss_scale_window{*entries, "fp16.loss_scale_window"};
  Setting<int64_t> hysteresis{*entries, "fp16.hysteresis"};
  Setting<bool> consecutive_hysteresis{*entries, "fp16.consecutive_hysteresis"};
  Setting<double> min_loss_scale{*entries, "fp16.min_loss_scale"};
  Setting<bool> tf32{*entries, "tf32"};
  Setting<std::string> communication_type{*entries, "communication_data_type"};
};

struct OffloadSettings : SettingsSection {
  std::string section;
  Setting<std::string> device{*entries, section + ".device"};
  Setting<double> ratio{*entries, section + ".ratio"};
  Setting<double> nvme_ratio{*entries, section + ".nvme_ratio"};
  Setting<std::string> nvme_path{*entries, section + ".nvme_path"};
};

struct StrategySettings : SettingsSection {
  OffloadSettings offload_optimizer{{entries}, "zero_optimization.offload_optimizer"};
  OffloadSettings offload_param{{entries}, "zero_optimization.offload_param"};
  Setting<std::string> choice{*entries, "strategy"};
  Setting<int64_t> stage{*entries, "zero_optimization.stage"};
  Setting<int64_t> shard_ranks{*entries, "zero_optimization.shard_ranks"};
  Setting<bool> offload_activations{*entries, "offload_activations"};
  Setting<bool> share_prefixes{*entries, "share_prefixes"};
  Setting<Json> tile_mlp{*entries, "tile_mlp"};
  Setting<int64_t> recompute_level{*entries, "recompute.level"};
  Setting<Json> recompute_layers{*entries, "recompute.layers"};
  Setting<std::vector<int64_t>> no_recompute_layers{*entries, "recompute.no_recompute_layers"};
  Setting<std::string> attention_kernel{*entries, "attention_kernel"};
  Setting<bool> reproducible{*entries, "reproducible"};
  Setting<bool> tensor_fusion{*entries, "tensor_fusion"};
};

struct MachineSettings : SettingsSection {
  Setting<std::string> device{*entries, "device"};
  Setting<std::string> hardware{*entries, "hardware"};
  Setting<int64_t> threads{*entries, "threads"};
  Setting<double> stall_timeout{*entries, "stall_timeout"};
  Setting<int64_t> memory_limit{*entries, "memory_limit"};
  Setting<int64_t> host_memory_limit{*entries, "host_memory_limit"};
  Setting<int64_t> disk_limit{*entries, "disk_limit"};
};

struct EvaluationSettings : SettingsSection {
  Setting<std::string> strategy{*entries, "eval_strategy"};
  Setting<Json> steps{*entries, "eval_steps"};
  Setting<bool> on_start{*entries, "eval_on_start"};
  Setting<bool> load_best_model_at_end{*entries, "load_best_model_at_end"};
  Setting<std::string> metric_for_best_model{*entries, "metric_for_best_model"};
  Setting<bool> greater_is_better{*entries, "greater_is_better"};
};

struct SaveSettings : SettingsSection {
  Setting<std::string> strategy{*entries, "save_strategy"};
  Setting<Json> steps{*entries, "save_steps"};
  Setting<double> minutes{*entries, "save_minutes"};
  Setting<bool> in_background{*entries, "save_in_background"};
  Setting<int64_t> total_limit{*entries, "save_total_limit"};
  Setting<std::string> dtype{*entries, "save_dtype"};
  Setting<int64_t> max_shard_size{*entries, "max_shard_size"};
  Setting<Json> resume_from_checkpoint{*entries, "resume_from_checkpoint"};
  Setting<bool> resume_with_changes{*entries, "resume_with_changes"};
};

struct MonitorSettings : SettingsSection {
  std::string section;
  Setting<bool> enabled{*entries, section + ".enabled"};
  Setting<std::string> output_path{*entries, section + ".output_path"};
  Setting<std::string> job_name{*entries, section + ".job_name"};
};

struct LogSettings : SettingsSection {
  MonitorSettings tensorboard{{entries}, "tensorboard"};
  MonitorSettings csv_monitor{{entries}, "csv_monitor"};
  Setting<Json> steps{*entries, "logging_steps"};
  Setting<int64_t> trace_step{*entries, "trace_step"};
  Setting<Json> report_to{*entries, "report_to"};
  Setting<std::string> logging_dir{*entries, "logging_dir"};
  Setting<std::string> run_name{*entries, "run_name"};
  Setting<std::string> project{*entries, "project"};
  Setting<bool> wandb{*entries, "wandb.enabled"};
  Setting<std::string> wandb_project{*entries, "wandb.project"};
  Setting<std::string> wandb_team{*entries, "wandb.team"};
  Setting<std::string> wandb_group{*entries, "wandb.group"};
};

struct UploadSettings : SettingsSection {
  Setting<bool> enabled{*entries, "push_to_hub"};
  Setting<std::string> repository{*entries, "hub_model_id"};
  Setting<bool> is_private{*entries, "hub_private_repo"};
  Setting<std::string> branch{*entries, "hub_revision"};
  Setting<std::string> token{*entries, "hub_token"};
};

struct Settings : SettingsSection {
  // `kept_defaults` is for with_defaults().
  explicit Settings(std::vector<Source> its_sources, const Json& kept_defaults = Json::object());
  Settings(const std::vector<std::string>& files, const std::vector<std::string>& assignments)
      : Settings(parse_sources(files, assignments)) {}

  // The origins of the sources that are files.
  std::vector<std::string> files() const;

  std::vector<Source> sources;
  ModelSettings model{{entries}};
  TaskSettings task{{entries}};
  DataSettings data{{entries}};
  TuningSettings tuning{{entries}};
  BatchSettings batch{{entries}};
  OptimizerSettings optimizer{{entries}};
  DeepSpeedScheduleSettings deepspeed_schedule{{entries}};
  TrainerScheduleSettings trainer_schedule{{entries}};
  PrecisionSettings precision{{entries}};
  StrategySettings strategy{{entries}};
  MachineSettings machine{{entries}};
  EvaluationSettings evaluation{{entries}};
  SaveSettings saving{{entries}};
  LogSettings logging{{entries}};
  UploadSettings upload{{entries}};
  Setting<int64_t> max_steps{*entries, "max_steps"};
  Setting<double> num_train_epochs{*entries, "num_train_epochs"};
  Setting<int64_t> seed{*entries, "seed"};
  Setting<std::string> output_dir{*entries, "output_dir"};
};

}  // namespace shardwise
