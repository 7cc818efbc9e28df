#include "launch/spec/resolved_config.h"

#include <algorithm>

#include "launch/spec/offload_config.h"
#include "launch/spec/run_spec.h"
#include "launch/spec/strategy_config.h"

namespace shardwise {
namespace {

// A copy of the settings' entries, with a run's decisions applied to it.
class Resolution {
 public:
  explicit Resolution(const Settings& settings) : entries_(*settings.entries) {}

  void set(const std::string& key, const Json& value) {
    Entry& entry = entries_[key];
    entry.value = value;
    entry.is_idle = false;
  }
  template <class Value>
  void set(const Setting<Value>& setting, const Json& value) {
    set(setting.key(), value);
  }
  // Drops settings that the run has no use for, and lists any that the config stated.
  void drop(const auto&... settings) { ((entries_.at(settings.key()).is_idle = true), ...); }
  void drop_section(const std::string& section) {
    for (auto& [key, entry] : entries_) entry.is_idle = entry.is_idle || lies_in(key, section);
  }
  // For settings that have acted through others, which now say the same.
  void absorb(const auto&... settings) { (entries_.erase(settings.key()), ...); }
  void absorb_key(const std::string& key) { entries_.erase(key); }

  ResolvedConfig finish() const {
    ResolvedConfig resolved{Json::object(), {}};
    for (const auto& [key, entry] : entries_) {
      const bool is_override = key.starts_with("model.") && entry.is_stated();  // null is a value there
      if (entry.is_idle && entry.is_stated()) resolved.without_effect.push_back(entry);
      if (entry.is_idle || (entry.value.is_null() && !is_override)) continue;
      Json* place = &resolved.values;
      for (size_t start = 0, end = 0; end != std::string::npos; start = end + 1) {
        end = key.find('.', start);
        place = &(*place)[key.substr(start, end - start)];
      }
      *place = entry.value;
    }
    return resolved;
  }

 private:
  Entries entries_;
};

void resolve_model(Resolution& all, const RunSpec& spec) {
  const Settings& settings = spec.settings;
  const OpenModel& model = spec.model;
  const ModelSource& source = model.source;
  if (!spec.data.text) {  // a program's own model takes no overrides
    for (const auto& [name, entry] : settings.model.overrides()) all.drop_section("model." + name);
  } else if (!source.config && !model.description.bridged) {
    for (const auto& [name, value] : model.description.config.items()) all.set("model." + name, value);
  }
  const bool is_bridged = model.description.bridged != nullptr;
  if (spec.data.text) all.set(settings.model.backend, is_bridged ? "pytorch" : "native");
  if (!spec.data.text) all.drop(settings.model.backend);
  if (!spec.data.text || !is_bridged) all.drop(settings.model.trust_remote_code);
  if (!spec.revisions.contains(settings.model.from.value_or(""))) all.drop(settings.model.revision);
  if (!source.uses_stated_base) all.drop(settings.model.base);
  if (!source.note) all.drop(settings.model.allow_other_base);
  if (!source.base) all.drop(settings.model.ignore_weights);

  const TuningSettings& tuning = settings.tuning;
  all.set(tuning.freeze, model.tuning.freeze);
  all.set(tuning.quantization, model.tuning.quantized.empty() ? "none" : "nf4");
  if (!model.tuning.adapter) {
    all.drop_section("lora");
    if (tuning.lora.has_value()) all.absorb(tuning.lora);
    return;
  }
  const AdapterConfig& adapter = model.tuning.stated_adapter;
  all.set(tuning.lora, true);
  all.set(tuning.r, adapter.lora.rank);
  all.set(tuning.alpha, adapter.lora.alpha);
  all.set(tuning.use_rslora, adapter.lora.rank_stabilized);
  all.set(tuning.dropout, adapter.lora.dropout);
  all.set(tuning.target_modules, adapter.target_modules);
  all.set(tuning.target_parameters, adapter.target_parameters);
  all.set(tuning.modules_to_save, adapter.modules_to_save);
  if (!source.uses_lora_from) all.drop(tuning.from);
}

void resolve_task(Resolution& all, const RunSpec& spec) {
  const TaskSettings& keys = spec.settings.task;
  const ModelDescription& description = spec.model.description;
  if (!has_task(description.model, dpo_task)) all.drop(keys.loss_type);
  if (!description.has_scores() || description.token_types > 0) all.drop(keys.pad_token);
  if (spec.command == Command::session) all.drop(keys.disable_dropout);
  if (!description.model.drops && spec.model.tuning.stated_adapter.lora.dropout > 0)
    all.drop(spec.settings.tuning.dropout);
  all.absorb(spec.settings.tuning.task_type);
}

void resolve_data(Resolution& all, const RunSpec& spec) {
  const DataSettings& keys = spec.settings.data;
  const Data& data = spec.data;
  if (data.has_one_length && data.bin_tokens == 0) all.set(keys.sequence_length, data.sequence_length);
  if (data.bin_tokens == 0) all.drop(keys.packing);
  if (!data.has_splits[0] && !data.has_splits[1]) all.drop(keys.config);
  if (!data.has_splits[0] && keys.train_split.value_or("").find('[') == std::string::npos) all.drop(keys.train_split);
  if (!data.has_splits[1] && keys.test_split.value_or("").find('[') == std::string::npos) all.drop(keys.test_split);
  if (!data.has_eval) all.drop(keys.max_eval_samples, keys.eval_overlap);
  if (!data.shuffle) all.drop(keys.seed);
  const bool finds_answers = spec.model.description.finds_answers();
  if (!finds_answers) all.drop(keys.max_answer_length);
  if (!data.text || !has_task(spec.model.tuned, causal_lm_task))
    all.drop(keys.format, keys.join_text, keys.keep_tail, keys.assistant_only_loss, keys.completion_only_loss);
  if (!data.text) {
    all.drop(keys.train, keys.eval, keys.max_length, keys.tokenizer, keys.add_special_tokens, keys.eos_token,
             keys.ignore_fields);
    all.drop_section("data.columns");
  } else {
    if (data.bin_tokens == 0) all.absorb(keys.max_length);
    if (data.text->reads_bytes()) all.set(keys.tokenizer, "bytes");
  }
  const ChatTemplate* chat = data.text ? data.text->loaded_chat() : nullptr;
  if (chat == nullptr && data.is_open) all.drop(keys.chat_template, keys.require_end_token, keys.roles);
  if (chat != nullptr && chat->uses_today()) {
    all.set(keys.chat_date, data.text->chat_date());
  } else if (data.is_open) {
    all.drop(keys.chat_date);
  }
}

void resolve_precision(Resolution& all, const PrecisionSettings& precision, const Strategy& strategy) {
  if (strategy.precision.type != DType::fp16) all.drop_section("fp16");
  all.set(precision.fp16, strategy.precision.type == DType::fp16);
  all.set(precision.bf16, strategy.precision.type == DType::bf16);
  all.set(precision.communication_type, name_of(strategy.precision.communication_type));
}

void resolve_offloads(Resolution& all, const RunSpec& spec, const Strategy& strategy) {
  const Json offloads = offload_keys(strategy);
  for (const auto& [key, value] : offloads.items()) {
    if (value.is_null()) {
      all.drop_section(key);
    } else {
      all.set(key, value);
    }
  }
  const bool may_use_disk = strategy.offload.optimizer_shares.on_disk > 0 ||
                            strategy.offload.parameter_shares.on_disk > 0 ||
                            (spec.search_space && spec.search_space->disk);
  const StrategySettings& keys = spec.settings.strategy;
  for (const OffloadSettings* offload : {&keys.offload_optimizer, &keys.offload_param}) {
    if (!may_use_disk || offload->nvme_path.value_or("").empty()) all.drop(offload->nvme_path);
  }
}

void resolve_strategy(Resolution& all, const RunSpec& spec, const Strategy& strategy) {
  const BatchSettings& batch = spec.settings.batch;
  const StrategySettings& keys = spec.settings.strategy;
  all.set(keys.choice, "manual");  // every choice has been made
  all.set(batch.total, strategy.batch_size(spec.platform.ranks));
  if (strategy.packs()) {
    all.absorb(batch.micro, batch.accumulation);
    all.set(batch.tokens, batch.tokens.value_or(strategy.batch.token_budget));
  } else {
    all.set(batch.micro, strategy.batch.micro_batch);
    all.set(batch.accumulation, strategy.batch.accumulation);
  }
  all.set(keys.share_prefixes, strategy.shares_prefixes);
  if (strategy.stage < 2 && !spec.search_space && *keys.shard_ranks != 0) all.drop(keys.shard_ranks);
  if (strategy.tile_tokens > 0 && !has_tiles(spec.model.description)) all.drop(keys.tile_mlp);
  resolve_offloads(all, spec, strategy);
  if (!spec.search_space) return;
  all.set(keys.stage, strategy.stage);
  all.set(keys.shard_ranks, strategy.shard_ranks);
  all.set(keys.tile_mlp, tile_value(strategy));
  all.set(keys.offload_activations, strategy.offload.activations);
  all.set(batch.wave, strategy.batch.wave);
  all.set(keys.recompute_layers, strategy.recompute);
  all.absorb(keys.recompute_level);
}

void resolve_training(Resolution& all, const Settings& settings, const TrainingSpec& training) {
  const LearningRateSchedule& schedule = training.settings.schedule;
  if (const DeepSpeedScheduleSettings& keys = settings.deepspeed_schedule; keys.type.has_value()) {
    // A share of a run whose length is unknown cannot be turned into steps.
    if (training.steps || !settings.trainer_schedule.warmup_steps.is_stated()) {
      all.set(keys.warmup_num_steps, schedule.warmup_steps);
      all.absorb(settings.trainer_schedule.warmup_steps);
    } else if (!keys.warmup_num_steps.is_stated()) {
      all.absorb(keys.warmup_num_steps);
    }
    if (keys.warmup_min_lr.has_value()) all.set("scheduler.params.warmup_max_lr", schedule.peak);
    if (schedule.total_steps > 0) all.set(keys.total_num_steps, schedule.total_steps);
  }
  const EvaluationSettings& evaluation = settings.evaluation;
  if (!training.evaluates) all.drop(evaluation.steps, evaluation.on_start);
  if (!training.best) all.drop(evaluation.metric_for_best_model, evaluation.greater_is_better);
}

void resolve_output(Resolution& all, const RunSpec& spec, const Strategy& strategy) {
  const Settings& settings = spec.settings;
  const LogSettings& logging = settings.logging;
  all.set(settings.saving.dtype, name_of(spec.output.save_type));
  if (spec.mode == Mode::train) all.set(settings.saving.in_background, strategy.save_in_background);
  if (spec.mode != Mode::train) {
    for (const char* monitor : {"tensorboard", "csv_monitor"}) all.drop_section(monitor);
    all.drop(logging.report_to, settings.upload.enabled);
  }
  const std::vector<std::string>& trackers = spec.output.trackers;
  if (trackers.empty()) all.drop(logging.run_name, logging.project);
  if (std::ranges::count(trackers, "wandb") == 0)
    all.drop(logging.wandb_project, logging.wandb_team, logging.wandb_group);
  if (spec.output.monitors.tensorboard != Path(logging.logging_dir.value_or(""))) all.drop(logging.logging_dir);
}

// In a session the program reads the data, and decides when to evaluate, to log and to save.
void resolve_session(Resolution& all, const Settings& settings) {
  for (const char* section : {"data", "tensorboard", "csv_monitor", "wandb"}) all.drop_section(section);
  const SaveSettings& saving = settings.saving;
  const LogSettings& logging = settings.logging;
  all.drop(settings.output_dir, settings.num_train_epochs, saving.strategy, saving.steps, saving.minutes,
           saving.total_limit, saving.resume_from_checkpoint, logging.steps, logging.trace_step, logging.report_to,
           logging.logging_dir, logging.run_name, logging.project, settings.upload.enabled);
}

}  // namespace

std::vector<std::string> ResolvedConfig::keys_without_effect() const {
  std::vector<std::string> keys(without_effect.size());
  std::ranges::transform(without_effect, keys.begin(), &Entry::spelling);
  return keys;
}

ResolvedConfig resolve_config(const RunSpec& spec) {
  const Strategy& strategy = spec.job->strategy;
  const Settings& settings = spec.settings;
  Resolution all(settings);
  for (const char* key : {"deepspeed", "optim", "hub_token", "packing_strategy"}) all.absorb_key(key);
  all.set(settings.machine.device, spec.platform.hardware.gpu ? "cuda" : "cpu");
  all.set(settings.machine.threads, spec.platform.threads);
  resolve_model(all, spec);
  resolve_task(all, spec);
  resolve_data(all, spec);
  resolve_precision(all, settings.precision, strategy);
  resolve_strategy(all, spec, strategy);
  resolve_training(all, settings, spec.training);
  resolve_output(all, spec, strategy);
  if (spec.command == Command::session) resolve_session(all, settings);
  if (spec.has_own_optimizer()) {
    all.drop_section("optimizer");
    all.set(settings.optimizer.lr, *settings.optimizer.lr);
  }
  ResolvedConfig resolved = all.finish();

  // tf32 and report_to keep their values: tf32 would take effect on other hardware, and report_to may take effect in
  // part.
  if (*settings.precision.tf32 && !strategy.precision.tf32)
    resolved.without_effect.push_back(settings.precision.tf32.entry());
  const Json services = settings.logging.report_to.value_or(Json());
  const auto is_served = [&](const Json& name) {
    return name == "tensorboard" || name == "all" || name == "none" ||
           std::ranges::count(spec.output.trackers, name.get<std::string>()) > 0;
  };
  if (spec.mode == Mode::train && !std::all_of(services.begin(), services.end(), is_served))
    resolved.without_effect.push_back(settings.logging.report_to.entry());
  return resolved;
}

}  // namespace shardwise
