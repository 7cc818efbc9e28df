set(parsing
  config/data_mixtures.cpp config/other_trainers.cpp
  config/deepspeed_keys.cpp config/defaults.cpp config/entry.cpp config/hjson.cpp config/keys.cpp config/merge.cpp
  config/settings.cpp config/shipped.cpp config/sources.cpp config/trainer_keys.cpp config/translate.cpp
  hardware/hardware_file.cpp)
shardwise_folder(launch
  trainer.cpp ${parsing}
  commands/arguments.cpp commands/bench/bench.cpp commands/bench/measurement.cpp commands/bench/table.cpp
  commands/bench/variants.cpp commands/cache.cpp commands/calibrate.cpp commands/command_line.cpp
  commands/diagnostics.cpp commands/export.cpp commands/generate.cpp commands/mpirun.cpp commands/run_commands.cpp
  commands/schema.cpp commands/selftest.cpp commands/tokenize.cpp commands/version.cpp
  commands/key_flags.cpp commands/options.cpp commands/rental.cpp commands/report/report.cpp commands/report/runs.cpp
  config/schema.cpp
  hardware/back_end.cpp hardware/hardware.cpp hardware/platform.cpp
  inputs/data_config.cpp inputs/data_sources.cpp inputs/earlier_run.cpp inputs/held_out.cpp inputs/lora_modules.cpp
  inputs/model_backend.cpp inputs/model_source.cpp inputs/open_model.cpp inputs/peft_checks.cpp inputs/sample_text.cpp
  inputs/predictions.cpp inputs/special_tokens.cpp inputs/task.cpp inputs/task_config.cpp
  inputs/hub_client.cpp inputs/text_tools.cpp inputs/tuning_config.cpp
  output/console.cpp output/event_file.cpp output/monitors.cpp output/progress.cpp output/trackers.cpp
  run/best_checkpoint.cpp run/evaluate.cpp run/final_model.cpp run/identity.cpp run/kernel_checks.cpp
  run/model_writer.cpp run/new_folder.cpp run/plan.cpp run/process_setup.cpp run/reference.cpp
  run/resume.cpp run/run.cpp run/upload.cpp
  run/run_folder.cpp run/run_notes.cpp run/session.cpp run/stop_signals.cpp run/train.cpp run/update_probe.cpp
  spec/auto_strategy.cpp spec/memory_check.cpp spec/offload_config.cpp spec/output_config.cpp spec/report.cpp
  spec/resolved_config.cpp spec/run_spec.cpp spec/schedule_config.cpp spec/shortfall.cpp spec/strategy_config.cpp
  spec/optimizer_config.cpp spec/sharing_config.cpp spec/training_config.cpp spec/warnings.cpp)
target_link_libraries(shardwise_launch PUBLIC shardwise_sharding shardwise_models shardwise_data PRIVATE CLI11::CLI11)
# None of this runs within a step, and its JSON and its command line are slow to optimise.
if(SHARDWISE_SANITIZE)
  target_compile_options(shardwise_launch PRIVATE -O0)
elseif(CMAKE_UNITY_BUILD)
  target_compile_options(shardwise_launch PRIVATE $<$<CONFIG:Release>:-O1>)
endif()

# The hardware files and the shipped configs are built in, so that the program has them wherever it runs. Each list is
# of pairs: a file's path within `folder` without its ending, and its text.
function(build_in output folder)
  list(TRANSFORM ARGN PREPEND ${folder}/)
  file(GLOB paths CONFIGURE_DEPENDS RELATIVE ${folder} ${ARGN})
  list(REMOVE_ITEM paths schema.json)
  foreach(path ${paths})
    file(READ ${folder}/${path} text)
    string(REGEX REPLACE "[.]json$" "" name ${path})
    string(APPEND entries "{\"${name}\", R\"json(${text})json\"},\n")
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${folder}/${path})
  endforeach()
  file(CONFIGURE OUTPUT ${output} CONTENT "@entries@" @ONLY)
endfunction()
build_in(built_in_hardware.inc ${PROJECT_SOURCE_DIR}/configs/hardware *.json)
build_in(shipped_configs.inc ${PROJECT_SOURCE_DIR}/configs *.json benchmarks/*.json strategies/*.json tuning/*.json)
shardwise_embed(inputs/hub_client.py ${CMAKE_CURRENT_BINARY_DIR}/hub_client_script.inc)
shardwise_embed(output/tracker.py ${CMAKE_CURRENT_BINARY_DIR}/tracker_script.inc)
shardwise_embed(commands/report/page.html ${CMAKE_CURRENT_BINARY_DIR}/page.inc)
target_include_directories(shardwise_launch PRIVATE ${CMAKE_CURRENT_BINARY_DIR})

# All that the fuzzer needs of this folder, in a quarter of the time to compile.
if(SHARDWISE_SANITIZE)
  add_library(shardwise_launch_parsers STATIC EXCLUDE_FROM_ALL ${parsing})
  target_include_directories(shardwise_launch_parsers
    PUBLIC ${PROJECT_BINARY_DIR}/include/launch PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
  target_link_libraries(shardwise_launch_parsers PUBLIC shardwise_sharding shardwise_models shardwise_data)
  target_compile_options(shardwise_launch_parsers PRIVATE -O0)
else()
  add_library(shardwise_launch_parsers ALIAS shardwise_launch)
endif()

add_library(shardwise_main OBJECT main.cpp)  # the emulated program has it too
target_link_libraries(shardwise_main PUBLIC shardwise_launch)
add_executable(shardwise)
target_link_libraries(shardwise PRIVATE shardwise_main)
if(SHARDWISE_HAS_CUDA)
  add_dependencies(shardwise shardwise_cuda)
endif()
set_target_properties(shardwise PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
