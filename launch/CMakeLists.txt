shardwise_folder(launch
  auto_strategy.cpp back_end.cpp calibrate.cpp command_line.cpp commands.cpp console.cpp data_config.cpp event_file.cpp
  export.cpp hardware.cpp hardware_file.cpp hjson.cpp key_rules.cpp keys.cpp memory_check.cpp monitors.cpp
  old_spellings.cpp progress.cpp recipe.cpp report.cpp resume.cpp run_folder.cpp runner.cpp schema.cpp selftest.cpp
  settings.cpp setup.cpp spans.cpp stop_signals.cpp strategy_config.cpp testbed.cpp text_commands.cpp text_tools.cpp
  train.cpp trainer.cpp training_config.cpp version.cpp)
target_link_libraries(shardwise_launch PUBLIC shardwise_sharding shardwise_models shardwise_data PRIVATE CLI11::CLI11)

# The hardware files are built in, so that the planner has figures wherever the program runs.
foreach(name a100 cpu h100 rtx4090 t4)
  set(path ${PROJECT_SOURCE_DIR}/configs/hardware/${name}.json)
  file(READ ${path} text)
  string(APPEND entries "{\"${name}\", R\"json(${text})json\"},\n")
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${path})
endforeach()
file(CONFIGURE OUTPUT built_in_hardware.inc CONTENT "@entries@" @ONLY)
target_include_directories(shardwise_launch PRIVATE ${CMAKE_CURRENT_BINARY_DIR})

add_library(shardwise_main OBJECT main.cpp)  # the emulated program has it too
target_link_libraries(shardwise_main PUBLIC shardwise_launch)
add_executable(shardwise)
target_link_libraries(shardwise PRIVATE shardwise_main)
if(SHARDWISE_HAS_CUDA)
  add_dependencies(shardwise shardwise_cuda)
endif()
set_target_properties(shardwise PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
