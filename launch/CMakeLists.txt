shardwise_folder(launch
  back_end.cpp commands.cpp console.cpp data_config.cpp export.cpp hardware.cpp hjson.cpp keys.cpp memory_check.cpp
  old_spellings.cpp progress.cpp recipe.cpp report.cpp resume.cpp run_folder.cpp runner.cpp selftest.cpp settings.cpp
  setup.cpp stop_signals.cpp strategy_config.cpp text_commands.cpp text_tools.cpp train.cpp training_config.cpp)
target_link_libraries(shardwise_launch PUBLIC shardwise_sharding shardwise_models shardwise_data)

add_library(shardwise_main OBJECT main.cpp)  # the emulated program has it too
target_link_libraries(shardwise_main PUBLIC shardwise_launch CLI11::CLI11)
add_executable(shardwise)
target_link_libraries(shardwise PRIVATE shardwise_main)
if(SHARDWISE_HAS_CUDA)
  add_dependencies(shardwise shardwise_cuda)
endif()
set_target_properties(shardwise PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
