shardwise_folder(models
  config_file.cpp description.cpp folder.cpp generator.cpp gpt2.cpp gpt2_config.cpp hub.cpp layers.cpp llama.cpp
  llama_config.cpp)
target_link_libraries(shardwise_models PUBLIC shardwise_runtime)
