shardwise_folder(models
  description.cpp generator.cpp layers.cpp
  bridge/bridged_model.cpp bridge/bridged_unit.cpp
  families/bert.cpp families/decoder.cpp families/gemma3.cpp families/gpt2.cpp families/gpt_neox.cpp
  families/granite.cpp families/llama.cpp families/olmo2.cpp families/phi3.cpp families/qwen3_5.cpp
  families/qwen3_moe.cpp families/smollm3.cpp families/table.cpp
  graph/attention.cpp graph/delta_net.cpp graph/expert_linear.cpp graph/experts.cpp
  graph/graph_unit.cpp graph/key_value_cache.cpp graph/node.cpp
  graph/own_layer.cpp graph/linear.cpp graph/lora_branch.cpp graph/schedule.cpp
  graph/read_tokens.cpp graph/unit_graph.cpp graph/whole_rows.cpp
  hf/bitsandbytes.cpp hf/config_file.cpp hf/folder.cpp hf/hub.cpp hf/peft.cpp hf/text_files.cpp hf/rope_config.cpp
  objectives/answer_spans.cpp objectives/language_modelling.cpp objectives/logits_head.cpp
  objectives/prediction_objective.cpp objectives/preference.cpp objectives/row_scores.cpp
  objectives/sequence_scores.cpp objectives/tasks.cpp
  tuning/tuned_weights.cpp)
target_link_libraries(shardwise_models PUBLIC shardwise_runtime)
if(SHARDWISE_SANITIZE)
  # Its JSON is slow to optimise, and the sanitizers' tests spend their time in the kernels.
  target_compile_options(shardwise_models PRIVATE -O0)
endif()
