shardwise_folder(models
  bert.cpp bert_config.cpp config_file.cpp description.cpp folder.cpp generator.cpp gpt2.cpp gpt2_config.cpp hub.cpp
  layers.cpp llama.cpp llama_config.cpp)
target_link_libraries(shardwise_models PUBLIC shardwise_runtime)
# Every family has a Block and an Embedding of its own.
set_source_files_properties(bert.cpp gpt2.cpp llama.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
