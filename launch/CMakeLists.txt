shardwise_folder(launch
  commands.cpp console.cpp data_config.cpp keys.cpp memory_check.cpp progress.cpp report.cpp run_folder.cpp runner.cpp
  settings.cpp setup.cpp strategy_config.cpp training_config.cpp)
target_link_libraries(shardwise_launch PUBLIC shardwise_sharding shardwise_models shardwise_data)

add_executable(shardwise main.cpp)
target_link_libraries(shardwise PRIVATE shardwise_launch CLI11::CLI11)
target_compile_definitions(shardwise PRIVATE SHARDWISE_VERSION="${PROJECT_VERSION}")
set_target_properties(shardwise PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
