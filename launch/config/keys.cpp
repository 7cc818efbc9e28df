#include "launch/config/keys.h"

#include <fmt/format.h>

#include <vector>

#include "data/files/row_formats.h"

namespace shardwise {
namespace {

using namespace rules;
using Names = std::vector<std::string>;

constexpr int64_t most_steps = int64_t{1} << 32;
constexpr int64_t largest_batch = int64_t{1} << 24;

struct Table {
  void add(const std::string& name, const ValueRule& rule, const std::string& meaning,
           const std::string& fallback = "") {
    all.emplace(name, Key{rule, static_cast<int>(all.size()), topic, meaning, fallback});
  }
  void add(const Names& names, const ValueRule& rule, const std::string& meaning, const std::string& fallback = "") {
    for (const std::string& name : names) add(name, rule, meaning, fallback);
  }

  std::map<std::string, Key> all;
  std::string topic;
};

ValueRule path() { return text("it must be a path."); }

ValueRule float_type() {
  return choice({"fp32", "bf16", "fp16"},
                {{"float32", "fp32"}, {"bfloat16", "bf16"}, {"bfp16", "bf16"}, {"float16", "fp16"}});
}

void add_data(Table& keys) {
  keys.topic = "Model and data";
  keys.add("model.from", path(),
           "A Hugging Face folder with safetensors weights, or a hub name. The other keys of `model` override its "
           "`config.json`.",
           "a fresh model");
  keys.add(Names{"data.train", "data.eval"},
           either(path(), list_of(path(), 1, SIZE_MAX), "it must be a file, a glob, or a list of them."),
           "A file, a glob, or a list of them.");
  keys.add("data.sequence_length", whole(1, 1 << 24), "T, the most tokens in a sample.",
           "for a stream the model's context, up to 1024; else the longest row");
  keys.add("data.shuffle", flag(), "A seeded permutation of the samples, new in each epoch.", "true");
  keys.add("data.tokenizer", path(), "A folder, a hub name or `bytes`.", "the model's, or else `bytes`");
  keys.add("data.format", choice({row_format_names.begin(), row_format_names.end()}), "The shape of JSON rows.",
           "that of each file's first row");
  keys.add("data.chat_template", choice({"chatml", "llama3"}), "`chatml` or `llama3`.", "the model's");
  keys.add("data.chat_date", text(R"(it must be a date as text, such as "26 Jul 2024".)"),
           "For a template that states today's date.", "the day on which the run began");
  keys.add("data.eval_fraction", positive(1),
           "Instead of `data.eval`: hold out this share of `data.train`, drawn evenly by the seed.");
  keys.add("data.max_eval_samples", whole(1, most_steps),
           "Evaluate only the first so many of `data.eval`, or so many of those held out.", "all");
  keys.add("data.max_answer_length", whole(1, 1 << 24), "The most tokens in a span that BERT's `eval` finds.", "30");
  keys.add("data.cache_dir", path(), "Where tokenised text is kept.",
           "`$SHARDWISE_CACHE`, or else `~/.cache/shardwise`");
}

void add_batch(Table& keys) {
  keys.topic = "Batch and length";
  keys.add("train_batch_size", whole(1, largest_batch),
           "Samples in a step: micro-batch x accumulation x ranks. Any two of the three keys give the third.");
  keys.add("train_micro_batch_size_per_gpu", whole(1, largest_batch),
           "Samples that a rank takes through the model at once.", "8, without a total");
  keys.add("gradient_accumulation_steps", whole(1, largest_batch), "Micro-batches for each rank and step.", "1");
  keys.add("max_steps", whole(1, most_steps), "The run's length. It overrides the epochs.");
  keys.add("num_train_epochs", positive(1e6), "May be a fraction. The last step takes what is left.", "1");
  keys.add("seed", whole(0, INT64_MAX), "Of fresh weights, dropout and the order of samples.", "42");
}

void add_optimizer(Table& keys) {
  keys.topic = "Optimizer";
  keys.add("optimizer.type", choice({"Adam", "AdamW"}, {{"fusedadam", "Adam"}, {"cpuadam", "Adam"}}),
           "`AdamW` or `Adam`, for which `FusedAdam` and `CPUAdam` also stand.", "`AdamW`");
  keys.add("optimizer.params.lr", at_least(0), "The learning rate.",
           R"(1e-3; 5e-5 if `"auto"` or without `optimizer`)");
  keys.add("optimizer.params.betas", list_of(at_least(0, 1), 2, 2, "it must be two numbers from 0 to below 1."),
           "How slowly the two moments move.", "[0.9, 0.999]");
  keys.add("optimizer.params.eps", at_least(1e-30), "Added to the root of the second moment.", "1e-8");
  keys.add("optimizer.params.weight_decay", at_least(0), "On tensors of two or more dimensions.",
           "0; 0.01 with `torch_adam`");
  keys.add("optimizer.params.adam_w_mode", flag(), "For `Adam`: false adds the decay to the gradient.", "true");
  keys.add("optimizer.params.bias_correction", flag(), "Corrects the moments' start from zero.", "true");
  keys.add("optimizer.params.torch_adam", flag(), "Takes PyTorch's default for the weight decay.", "false");
  keys.add("gradient_clipping", at_least(0), "The largest global norm. 0 is off.", "1");
  keys.add("max_skipped_steps", whole(1, most_steps),
           "So many steps in a row with a gradient that is not finite end the run.", "100");
}

void add_scheduler(Table& keys) {
  keys.topic = "Learning rate";
  keys.add("scheduler.type", choice({"WarmupLR", "WarmupDecayLR", "WarmupCosineLR"}),
           "After the warm-up, `WarmupLR` is constant, `WarmupDecayLR` falls along a line, and `WarmupCosineLR` along "
           "a cosine.",
           "a constant rate");
  keys.add("scheduler.params.warmup_num_steps", whole(0, most_steps), "The warm-up's length. Values below 2 act as 2.",
           R"(1000; 0 if `"auto"`)");
  keys.add("scheduler.params.warmup_type", choice({"log", "linear"}), "`log` or `linear`.", "`log`");
  keys.add("scheduler.params.warmup_min_lr", at_least(0),
           "Where the warm-up starts and the line ends. Not for the cosine.", "0");
  keys.add("scheduler.params.warmup_max_lr", at_least(0), "The peak. Not for the cosine.", "the optimizer's `lr`");
  keys.add("scheduler.params.warmup_min_ratio", at_least(0), "Where the cosine's warm-up starts, as a share of `lr`.",
           "0");
  keys.add("scheduler.params.cos_min_ratio", at_least(0), "Where the cosine ends, as a share of `lr`.", "1e-4");
  keys.add("scheduler.params.total_num_steps", whole(1, most_steps), "The step at which the line or the cosine ends.",
           "the run's length");
}

void add_precision(Table& keys) {
  keys.topic = "Precision";
  keys.add("bf16.enabled", flag(), R"(`"auto"` is on where the device has bf16 products and fp16 is off.)", "false");
  keys.add("fp16.enabled", flag(), R"(`"auto"` is on for a GPU without bf16.)", "false");
  keys.add("fp16.loss_scale", at_least(0, 1e30), "A fixed scale. 0 makes it dynamic.", "0");
  keys.add("fp16.initial_scale_power", whole(0, 100), "The dynamic scale starts at 2 to this power.", "16");
  keys.add("fp16.loss_scale_window", whole(1, most_steps), "Clean steps between doublings.", "1000");
  keys.add("fp16.hysteresis", whole(0, most_steps), "Overflows before the scale halves.", "2");
  keys.add("fp16.consecutive_hysteresis", flag(), "Each clean step restores that count.", "false");
  keys.add("fp16.min_loss_scale", at_least(0, 1e30), "An overflow at this scale ends the run.", "1");
  keys.add(
      "tf32", flag(),
      "Runs fp32 matrix multiplications on a GPU's tensor cores, from sm_80 on. Their factors are rounded to 10 bits "
      "of mantissa, and summed in fp32.",
      "false");
  keys.add("communication_data_type", float_type(),
           "`fp32`, `bf16` or `fp16`: each rank's gradient is rounded to it once before the sum. One rank rounds "
           "nothing, unless `reproducible`.",
           "the model's");
}

void add_strategy(Table& keys) {
  keys.topic = "Strategy";
  const ValueRule level = numbered({"none", "activation", "norms", "products", "block"},
                                   "it must be 0 to 4, or none, activation, norms, products or block.");
  keys.add("strategy", choice({"manual", "auto"}),
           "With `auto`, the planner chooses what the config leaves open, in place of the defaults here.", "`manual`");
  keys.add("hardware", path(), "A hardware file to predict times by.");
  keys.add("zero_optimization.stage", whole(0, 3),
           "Sharded: at 1 the optimizer's state, at 2 the gradients too, at 3 the parameters too.", "0");
  keys.add("zero_optimization.offload_optimizer.device", choice({"cpu", "none"}),
           "`cpu` keeps the optimizer's state and its update on the host.", "`none`");
  keys.add("zero_optimization.offload_param.device", choice({"cpu", "none"}),
           "`cpu` keeps the parameters' shards on the host. Only at stage 3.", "`none`");
  keys.add(Names{"zero_optimization.cpu_offload", "zero_optimization.cpu_offload_param"}, flag(),
           "The old spellings of the two offloads.");
  keys.add("offload_activations", flag(), "Block inputs wait on the host.", "false");
  keys.add("recompute.level", level,
           "What backward rebuilds: 0 to 4, or `none`, `activation`, `norms`, `products`, `block`.", "1");
  keys.add("recompute.no_recompute_layers",
           list_of(whole(INT32_MIN, INT32_MAX), 0, SIZE_MAX, "it must be a list of block numbers, counted from 0."),
           "Blocks at level 0, counted from 0.", "none");
  keys.add("recompute.layers",
           either(list_of(level, 0, SIZE_MAX), object_of(level),
                  R"(it must be a list with a level (0 to 4) for each block, or an object such as {"0": 4}.)"),
           R"(A list with a level for each block, or an object such as `{"0": 4}`.)");
  keys.add("accumulation_wave",
           either(exactly("all"), whole(1, largest_batch), R"(it must be a whole number from 1 up, or "all".)"),
           "Micro-batches in a wave: at most the accumulation count, or `all`.", "1");
  keys.add("reproducible", flag(), "The same bits for any ranks and strategy.", "false");
  keys.add("tensor_fusion", flag(), "False gives each tensor a collective and an optimizer launch, to compare with.",
           "true");
  keys.add(Names{"memory_limit", "host_memory_limit"}, memory_size(),
           "On a rank's device arena and its host arena: bytes, or a size such as `16GiB` or `500MB`.",
           "what is free; for `plan`, none");
  keys.add("device", choice({"cpu", "cuda", "auto"}), "`cpu`, `cuda` or `auto`.", "`auto`");
  keys.add("stall_timeout", positive(1e9), "Seconds that a rank waits for another.", "600");
  keys.add("threads", whole(1, 1024), "For each rank.", "its share of the physical cores that it is bound to");
}

void add_output(Table& keys) {
  keys.topic = "Output and checkpoints";
  keys.add("output_dir", path(), "The run's folder.", "`runs/` and the first config's name");
  keys.add("logging_steps", whole(1, most_steps), "Steps between printed lines.", "10");
  keys.add("eval_steps", whole(1, most_steps), "Steps between evaluations.", "after the last step only");
  keys.add("eval_on_start", flag(), "Evaluate before the first step too.", "false");
  keys.add("trace_step", whole(1, most_steps), "The step whose timeline is written.", "none");
  keys.add("save_dtype", float_type(), "Of `final/`: `fp32`, `bf16` or `fp16`.", "the source folder's, or else `fp32`");
  keys.add("max_shard_size", memory_size(), "`final/` is split into files of this size.", "50GB");
  keys.add("save_steps", whole(0, most_steps),
           "Steps between checkpoints. The last step is saved too. 0 saves only by time or on a signal.", "500");
  keys.add("save_minutes", positive(), "Also save when so long has passed since the last save.", "off");
  keys.add("save_total_limit", whole(1, most_steps), "How many checkpoints are kept.", "2");
  keys.add("resume_from_checkpoint", either(flag(), path(), "it must be true, false or a checkpoint's folder."),
           "True takes the newest whole one, if any. False refuses an `output_dir` that holds a run. Or a checkpoint's "
           "folder.",
           "true");
  keys.add("resume_with_changes", flag(), "Go on although settings that change the maths differ.", "false");
  keys.add(Names{"tensorboard.enabled", "csv_monitor.enabled"}, flag(),
           "Write the curves as TensorBoard events, or as CSV files.", "false");
  keys.add(Names{"tensorboard.output_path", "csv_monitor.output_path"}, any_text(),
           "They go into a folder within this one.", "the working directory");
  keys.add(Names{"tensorboard.job_name", "csv_monitor.job_name"}, any_text(), "That folder's name.",
           "`DeepSpeedJobName`");
}

// They tune DeepSpeed's own machinery or logs, and leave the maths alone.
void add_keys_without_effect(Table& keys) {
  keys.topic = "DeepSpeed's keys without effect";
  const auto add = [&](const std::string& section, const Names& names) {
    for (const std::string& name : names)
      keys.add(section + name, anything(), "Accepted, and listed at start-up as having no effect.");
  };
  add("", {"activation_checkpointing", "aio", "allgather_size", "checkpoint", "comms_logger", "compile",
           "data_types.grad_accum_dtype", "disable_allgather", "dump_state", "flops_profiler", "fp16.auto_cast",
           "gradient_predivide_factor", "memory_breakdown", "prescale_gradients", "steps_per_print",
           "wall_clock_breakdown", "wandb", "zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer"});
  add("zero_optimization.",
      {"allgather_bucket_size", "allgather_partitions", "contiguous_gradients", "cpu_offload_use_pin_memory",
       "ignore_unused_parameters", "memory_efficient_linear", "overlap_comm", "reduce_bucket_size", "reduce_scatter",
       "round_robin_gradients", "sub_group_size", "zero_hpz_partition_size"});
  for (const char* section : {"zero_optimization.", "zero_optimization.stage3_"}) {
    add(section, {"gather_16bit_weights_on_model_save", "gather_fp16_weights_on_model_save", "max_live_parameters",
                  "max_reuse_distance", "param_persistence_threshold", "prefetch_bucket_size"});
  }
  for (const char* section : {"zero_optimization.offload_optimizer.", "zero_optimization.offload_param."}) {
    add(section, {"buffer_count", "buffer_size", "fast_init", "max_in_cpu", "nvme_path", "pin_memory", "pipeline_read",
                  "pipeline_write", "ratio"});
  }
}

void add_unsupported_keys(Table& keys) {
  keys.topic = "DeepSpeed's keys that are refused";
  const auto add = [&](const std::string& section, const Names& names) {
    for (const std::string& name : names) keys.add(section + name, unsupported(), "Passes only when switched off.");
  };
  add("", {"amp", "bf16.bf16_master_weights_and_grads", "bf16.bf16_optimizer_states", "compression_training",
           "curriculum_learning", "data_efficiency", "elasticity", "fp16.fp16_master_weights_and_grads",
           "optimizer.params.amsgrad", "optimizer.params.max_grad_norm", "pipeline", "progressive_layer_drop",
           "quantize_training", "sparse_attention", "tensor_parallel", "torch_autocast"});
  add("zero_optimization.",
      {"zenflow", "zero_quantized_gradients", "zero_quantized_nontrainable_weights", "zero_quantized_weights"});
  const auto add_fixed = [&](const std::string& name, const Json& harmless, const std::string& reason) {
    keys.add(name, exactly(harmless, fmt::format("{} Remove it, or set it to {}.", reason, harmless.dump())),
             fmt::format("Passes only as {}.", harmless.dump()));
  };
  add_fixed("sequence_parallel_size", 1, "shardwise does not split sequences.");
  add_fixed("gradient_allreduce_op", "mean", "shardwise averages gradients.");
  add_fixed("scheduler.params.last_batch_iteration", -1, "a schedule cannot start in its middle.");
}

}  // namespace

const std::map<std::string, Key>& known_keys() {
  static const Table table = [] {
    Table keys;
    for (const auto add : {add_data, add_batch, add_optimizer, add_scheduler, add_precision, add_strategy, add_output,
                           add_keys_without_effect, add_unsupported_keys})
      add(keys);
    return keys;
  }();
  return table.all;
}

bool is_in_open_section(const std::string& key) {
  const std::string section = key.substr(0, key.find('.'));
  return section == "tensorboard" || section == "csv_monitor";
}

}  // namespace shardwise
