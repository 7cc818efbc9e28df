#include "launch/keys.h"

#include <fmt/core.h>

#include <algorithm>
#include <cmath>
#include <limits>
#include <sstream>
#include <vector>

#include "data/row_formats.h"
#include "runtime/text.h"

namespace shardwise {
namespace {

using Canonical = std::optional<Json>;
using Keys = std::map<std::string, KeyRule>;

constexpr int64_t most_steps = int64_t{1} << 32;
constexpr int64_t largest_batch = int64_t{1} << 24;
constexpr double unbounded = std::numeric_limits<double>::infinity();

template <class Test>
KeyRule rule(std::string demand, const Test& test) {
  return {[test](const Json& value) { return test(value) ? Canonical(value) : std::nullopt; }, std::move(demand)};
}

KeyRule flag() {
  return rule("it must be true or false.", [](const Json& value) { return value.is_boolean(); });
}

KeyRule whole(int64_t least, int64_t most) {
  return {[=](const Json& value) {
            const std::optional<int64_t> number = as_integer(value);
            return number && *number >= least && *number <= most ? Canonical(*number) : std::nullopt;
          },
          fmt::format("it must be a whole number from {} to {}.", least, most)};
}

KeyRule at_least(double least, double below = unbounded) {
  return rule(fmt::format("it must be a number from {}{}.", least,
                          below < unbounded ? fmt::format(" to below {}", below) : " up"),
              [=](const Json& value) { return value.is_number() && value >= least && value < below; });
}

KeyRule positive(double below = unbounded) {
  return rule(
      fmt::format("it must be a number above 0{}.", below < unbounded ? fmt::format(" and below {}", below) : ""),
      [=](const Json& value) { return value.is_number() && value > 0 && value < below; });
}

bool is_path(const Json& value) {
  return value.is_string() && !value.get<std::string>().empty() &&
         value.get<std::string>().find('\0') == std::string::npos;
}

KeyRule paths() {
  return rule("it must be a file, a glob, or a list of them.", [](const Json& value) {
    return is_path(value) || (value.is_array() && !value.empty() && std::ranges::all_of(value, is_path));
  });
}

// In any case. `synonyms` maps further spellings, in lower case, to choices.
KeyRule choice(const std::vector<std::string>& choices, std::map<std::string, std::string> synonyms = {}) {
  for (const std::string& name : choices) synonyms[lowercase(name)] = name;
  return {[synonyms](const Json& value) {
            const auto found = value.is_string() ? synonyms.find(lowercase(value)) : synonyms.end();
            return found == synonyms.end() ? std::nullopt : Canonical(found->second);
          },
          fmt::format("it must be {}.", listed(choices))};
}

KeyRule float_type() {
  return choice({"fp32", "bf16", "fp16"},
                {{"float32", "fp32"}, {"bfloat16", "bf16"}, {"bfp16", "bf16"}, {"float16", "fp16"}});
}

// Applies a rule to each member of a list or an object.
Canonical each(Json values, const KeyRule& member) {
  for (Json& value : values) {
    const Canonical accepted = member.canonical(value);
    if (!accepted) return std::nullopt;
    value = *accepted;
  }
  return {std::move(values)};
}

KeyRule recompute_level() {
  return {[](const Json& value) {
            const std::vector<Json> names{"none", "activation", "norms", "products", "block"};
            const auto name = std::ranges::find(names, value);
            return name != names.end() ? Canonical(name - names.begin()) : whole(0, 4).canonical(value);
          },
          "it must be 0 to 4, or none, activation, norms, products or block."};
}

KeyRule memory_size() {
  return {[](const Json& value) -> Canonical {
            if (!value.is_string()) return whole(1, int64_t{1} << 60).canonical(value);
            const std::map<std::string, double> units{{"", 1},         {"b", 1},       {"kb", 1e3},     {"mb", 1e6},
                                                      {"gb", 1e9},     {"tb", 1e12},   {"kib", 0x1p10}, {"mib", 0x1p20},
                                                      {"gib", 0x1p30}, {"tib", 0x1p40}};
            std::istringstream text(lowercase(value));
            double count = 0;
            std::string unit;
            std::string rest;
            text >> count >> unit >> rest;
            const double bytes = units.contains(unit) && rest.empty() ? count * units.at(unit) : 0;
            return bytes >= 1 && bytes < 0x1p60 ? Canonical(static_cast<int64_t>(bytes)) : std::nullopt;
          },
          R"(it must be a number of bytes, or a size such as "16GiB" or "500MB".)"};
}

// A key that shardwise cannot honour passes only with the value that asks for nothing.
KeyRule only(const Json& harmless, const std::string& reason) {
  return rule(fmt::format("{} Remove it, or set it to {}.", reason, harmless.dump()),
              [harmless](const Json& value) { return value == harmless; });
}

KeyRule unsupported() {
  return rule("shardwise does not have this feature. Remove the key.", [](const Json& value) {
    return value == false || (value.is_object() && (value.empty() || value.value("enabled", Json()) == false));
  });
}

void add(Keys& keys, const std::string& section, std::initializer_list<const char*> names, const KeyRule& shared) {
  for (const char* name : names) keys[section + name] = shared;
}

void add_own_keys(Keys& keys) {
  add(keys, "", {"model.from", "output_dir", "hardware", "data.tokenizer", "data.cache_dir"},
      rule("it must be a path.", is_path));
  add(keys, "data.", {"train", "eval"}, paths());
  add(keys, "",
      {"data.shuffle", "eval_on_start", "tensor_fusion", "offload_activations", "reproducible", "resume_with_changes"},
      flag());
  add(keys, "",
      {"max_steps", "logging_steps", "eval_steps", "max_skipped_steps", "data.max_eval_samples", "trace_step"},
      whole(1, most_steps));
  add(keys, "", {"memory_limit", "host_memory_limit", "max_shard_size"}, memory_size());
  keys["data.sequence_length"] = whole(1, 1 << 24);
  keys["data.eval_fraction"] = positive(1);
  keys["data.format"] = choice({row_format_names.begin(), row_format_names.end()});
  keys["data.chat_template"] = choice({"chatml", "llama3"});
  keys["data.chat_date"] = rule(R"(it must be a date as text, such as "26 Jul 2024".)", is_path);
  keys["num_train_epochs"] = positive(1e6);
  keys["seed"] = whole(0, std::numeric_limits<int64_t>::max());
  keys["save_dtype"] = float_type();
  keys["device"] = choice({"cpu", "cuda", "auto"});
  keys["stall_timeout"] = positive(1e9);
  keys["threads"] = whole(1, 1024);
  keys["accumulation_wave"] = {
      [](const Json& value) { return value == "all" ? Canonical(value) : whole(1, largest_batch).canonical(value); },
      R"(it must be a whole number from 1 up, or "all".)"};
  keys["recompute.level"] = recompute_level();
  keys["recompute.no_recompute_layers"] = {
      [](const Json& value) { return value.is_array() ? each(value, whole(INT32_MIN, INT32_MAX)) : std::nullopt; },
      "it must be a list of block numbers, counted from 0."};
  keys["recompute.layers"] = {
      [](const Json& value) { return value.is_structured() ? each(value, recompute_level()) : std::nullopt; },
      R"(it must be a list with a level (0 to 4) for each block, or an object such as {"0": 4}.)"};

  keys["resume_from_checkpoint"] = rule("it must be true, false or a checkpoint's folder.",
                                        [](const Json& value) { return value.is_boolean() || is_path(value); });
  keys["save_steps"] = whole(0, most_steps);
  keys["save_minutes"] = positive();
  keys["save_total_limit"] = whole(1, most_steps);
  keys["strategy"] = choice({"manual", "auto"});
}

void add_deepspeed_keys(Keys& keys) {
  add(keys, "", {"train_batch_size", "train_micro_batch_size_per_gpu", "gradient_accumulation_steps"},
      whole(1, largest_batch));
  keys["gradient_clipping"] = at_least(0);
  keys["communication_data_type"] = float_type();

  keys["optimizer.type"] = choice({"Adam", "AdamW"}, {{"fusedadam", "Adam"}, {"cpuadam", "Adam"}});
  add(keys, "optimizer.params.", {"lr", "weight_decay"}, at_least(0));
  add(keys, "optimizer.params.", {"bias_correction", "adam_w_mode", "torch_adam"}, flag());
  keys["optimizer.params.eps"] = at_least(1e-30);
  keys["optimizer.params.betas"] = {[](const Json& value) {
                                      return value.is_array() && value.size() == 2 ? each(value, at_least(0, 1))
                                                                                   : std::nullopt;
                                    },
                                    "it must be two numbers from 0 to below 1."};

  keys["scheduler.type"] = choice({"WarmupLR", "WarmupDecayLR", "WarmupCosineLR"});
  add(keys, "scheduler.params.", {"warmup_min_lr", "warmup_max_lr", "warmup_min_ratio", "cos_min_ratio"}, at_least(0));
  keys["scheduler.params.warmup_num_steps"] = whole(0, most_steps);
  keys["scheduler.params.total_num_steps"] = whole(1, most_steps);
  keys["scheduler.params.warmup_type"] = choice({"log", "linear"});
  keys["scheduler.params.last_batch_iteration"] = only(-1, "a schedule cannot start in its middle.");

  add(keys, "", {"bf16.enabled", "fp16.enabled", "fp16.consecutive_hysteresis"}, flag());
  add(keys, "fp16.", {"loss_scale", "min_loss_scale"}, at_least(0, 1e30));
  keys["fp16.initial_scale_power"] = whole(0, 100);
  keys["fp16.loss_scale_window"] = whole(1, most_steps);
  keys["fp16.hysteresis"] = whole(0, most_steps);

  keys["zero_optimization.stage"] = whole(0, 3);
  add(keys, "zero_optimization.", {"offload_optimizer.device", "offload_param.device"}, choice({"cpu", "none"}));
  add(keys, "zero_optimization.", {"cpu_offload", "cpu_offload_param"}, flag());  // respelt, if that is what they are
}

// They tune DeepSpeed's own machinery or logs, and leave the maths alone.
void add_keys_without_effect(Keys& keys) {
  const KeyRule anything = rule("", [](const Json& /*value*/) { return true; });
  add(keys, "",
      {"activation_checkpointing",
       "aio",
       "allgather_size",
       "checkpoint",
       "comms_logger",
       "compile",
       "csv_monitor",
       "data_types.grad_accum_dtype",
       "disable_allgather",
       "dump_state",
       "flops_profiler",
       "fp16.auto_cast",
       "gradient_predivide_factor",
       "memory_breakdown",
       "prescale_gradients",
       "steps_per_print",
       "tensorboard",
       "wall_clock_breakdown",
       "wandb",
       "zero_allow_untested_optimizer",
       "zero_force_ds_cpu_optimizer"},
      anything);
  add(keys, "zero_optimization.",
      {"allgather_bucket_size", "allgather_partitions", "contiguous_gradients", "cpu_offload_use_pin_memory",
       "ignore_unused_parameters", "memory_efficient_linear", "overlap_comm", "reduce_bucket_size", "reduce_scatter",
       "round_robin_gradients", "sub_group_size", "zero_hpz_partition_size"},
      anything);
  for (const char* section : {"zero_optimization.", "zero_optimization.stage3_"}) {
    add(keys, section,
        {"gather_16bit_weights_on_model_save", "gather_fp16_weights_on_model_save", "max_live_parameters",
         "max_reuse_distance", "param_persistence_threshold", "prefetch_bucket_size"},
        anything);
  }
  for (const char* section : {"zero_optimization.offload_optimizer.", "zero_optimization.offload_param."}) {
    add(keys, section,
        {"buffer_count", "buffer_size", "fast_init", "max_in_cpu", "nvme_path", "pin_memory", "pipeline_read",
         "pipeline_write", "ratio"},
        anything);
  }
}

void add_unsupported_keys(Keys& keys) {
  add(keys, "",
      {"amp", "bf16.bf16_master_weights_and_grads", "bf16.bf16_optimizer_states", "compression_training",
       "curriculum_learning", "data_efficiency", "elasticity", "fp16.fp16_master_weights_and_grads",
       "optimizer.params.amsgrad", "optimizer.params.max_grad_norm", "pipeline", "progressive_layer_drop",
       "quantize_training", "sparse_attention", "tensor_parallel", "torch_autocast"},
      unsupported());
  add(keys, "zero_optimization.",
      {"zenflow", "zero_quantized_gradients", "zero_quantized_nontrainable_weights", "zero_quantized_weights"},
      unsupported());
  keys["sequence_parallel_size"] = only(1, "shardwise does not split sequences.");
  keys["gradient_allreduce_op"] = only("mean", "shardwise averages gradients.");
}

}  // namespace

const std::map<std::string, KeyRule>& known_keys() {
  static const Keys all = [] {
    Keys keys;
    add_own_keys(keys);
    add_deepspeed_keys(keys);
    add_keys_without_effect(keys);
    add_unsupported_keys(keys);
    return keys;
  }();
  return all;
}

}  // namespace shardwise
