// DeepSpeed's and PEFT's keys that shardwise does not act on.
#include "launch/config/key_table.h"

namespace shardwise {
namespace {

// They tune DeepSpeed's own machinery or logs, and leave the maths alone.
void add_keys_without_effect(KeyTable& keys) {
  keys.topic = "DeepSpeed's keys without effect";
  keys.add_without_effect(
      "", {"activation_checkpointing", "aio", "allgather_size", "checkpoint", "comms_logger", "compile",
           "data_types.grad_accum_dtype", "disable_allgather", "dump_state", "flops_profiler", "fp16.auto_cast",
           "gradient_predivide_factor", "memory_breakdown", "prescale_gradients", "steps_per_print",
           "wall_clock_breakdown", "zero_allow_untested_optimizer", "zero_force_ds_cpu_optimizer"});
  keys.add_without_effect(
      "", {"bf16.check_grad_overflow", "bf16.immediate_grad_update", "comet", "data_types.buffer_dtype", "datastates",
           "disable_python_gc", "graph_harvesting", "log_level", "managed_gradient_accumulation", "nebula",
           "optimizer.legacy_fusion", "optimizer.params.foreach", "optimizer.params.fp32_optimizer_states",
           "optimizer.params.fused", "seq_parallel_communication_data_type", "sparse_gradients", "timers",
           "use_data_before_expert_parallelism", "vocabulary_size"});
  keys.add_without_effect(
      "zero_optimization.",
      {"allgather_bucket_size", "allgather_partitions", "contiguous_gradients", "cpu_offload_use_pin_memory",
       "ignore_unused_parameters", "memory_efficient_linear", "overlap_comm", "reduce_bucket_size", "reduce_scatter",
       "round_robin_gradients", "sub_group_size", "zero_hpz_partition_size"});
  keys.add_without_effect(
      "zero_optimization.",
      {"compute_grad_norm", "elastic_checkpoint", "enable_sanity_checks", "leaf_module", "legacy_stage1",
       "load_from_fp32_weights", "log_trace_cache_warnings", "mics_hierarchical_params_gather",
       "offload_optimizer.cpuadam_cores_perc", "offload_optimizer.super_offload", "override_module_apply",
       "parameter_alignment", "pipeline_loading_checkpoint", "reflow", "retain_gpu_grad_partition_until_step",
       "save_muon_momentum_buffer_in_memory", "use_multi_rank_bucket_allreduce", "zeropp_loco_param"});
  for (const char* section : {"zero_optimization.", "zero_optimization.stage3_"}) {
    keys.add_without_effect(
        section, {"gather_16bit_weights_on_model_save", "gather_fp16_weights_on_model_save", "max_live_parameters",
                  "max_reuse_distance", "param_persistence_threshold", "prefetch_bucket_size", "allgather_sequential",
                  "model_persistence_threshold", "module_granularity_threshold", "use_all_reduce_for_fetch_params"});
  }
  for (const char* section : {"zero_optimization.offload_optimizer.", "zero_optimization.offload_param."}) {
    keys.add_without_effect(section, {"buffer_count", "buffer_size", "fast_init", "max_in_cpu", "pin_memory",
                                      "pipeline_read", "pipeline_write"});
  }
}

void add_unsupported_keys(KeyTable& keys) {
  keys.topic = "DeepSpeed's and PEFT's keys that are refused";
  keys.add_unsupported("", {"amp", "compression_training", "curriculum_learning", "data_efficiency", "elasticity",
                            "fp16.fp16_master_weights_and_grads", "optimizer.params.amsgrad",
                            "optimizer.params.max_grad_norm", "pipeline", "progressive_layer_drop", "quantize_training",
                            "sparse_attention", "tensor_parallel", "torch_autocast"});
  keys.add_unsupported("", {"autotuning", "dataloader_drop_last", "eigenvalue", "expert_parallel", "hybrid_engine",
                            "weight_quantization"});
  keys.add_unsupported("zero_optimization.", {"zenflow", "zero_quantized_gradients",
                                              "zero_quantized_nontrainable_weights", "zero_quantized_weights"});
  keys.add_unsupported(
      "lora.", {"alpha_pattern", "ensure_weight_tying", "exclude_modules", "layer_replication", "layers_to_transform",
                "loftq_config", "lora_bias", "rank_pattern", "trainable_token_indices", "use_dora"});
  keys.add_fixed("data_types.param_dtype", nullptr, "bf16.enabled and fp16.enabled choose the type of the parameters.");
  keys.add_fixed("lora.bias", "none", "shardwise does not train biases beside adapters.");
  keys.add_fixed("lora.init_lora_weights", true, "fresh adapters start only as in PEFT's default.");
  keys.add_fixed("optimizer.params.dampening", 0, "SGD has no dampening here.");
  keys.add_fixed("optimizer.params.ns_method", "standard", "Muon has only the standard Newton-Schulz iteration here.");
  keys.add_fixed("sequence_parallel_size", 1, "shardwise does not split sequences.");
  keys.add_fixed("gradient_allreduce_op", "mean", "shardwise averages gradients.");
  keys.add_fixed("scheduler.params.last_batch_iteration", -1, "a schedule cannot start in its middle.");
}

}  // namespace

void add_deepspeed_keys(KeyTable& keys) {
  add_keys_without_effect(keys);
  add_unsupported_keys(keys);
}

}  // namespace shardwise
