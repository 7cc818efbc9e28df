shardwise_folder(models
  description.cpp generator.cpp layers.cpp
  families/bert.cpp families/bert_config.cpp families/gpt2.cpp families/gpt2_config.cpp families/llama.cpp
  families/llama_config.cpp
  hf/config_file.cpp hf/folder.cpp hf/hub.cpp)
target_link_libraries(shardwise_models PUBLIC shardwise_runtime)
# Every family has a Block and an Embedding of its own.
set_source_files_properties(families/bert.cpp families/gpt2.cpp families/llama.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
