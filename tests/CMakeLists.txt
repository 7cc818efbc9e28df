# The folders mirror the sources. CTest runs each test case as a process of its own.
find_package(Catch2 REQUIRED)
include(Catch)
# clang-tidy looks for its settings beside the unity files.
configure_file(.clang-tidy .clang-tidy COPYONLY)

# The tests' own code is slow to optimise, and most of their time is spent in the product.
add_compile_options(-Og)

add_library(test_support STATIC support/back_end.cpp support/folders.cpp)
target_include_directories(test_support PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(test_support PUBLIC shardwise_runtime Catch2::Catch2WithMain)
target_compile_definitions(test_support PRIVATE FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")
add_library(test_environment OBJECT support/environment.cpp)
target_include_directories(test_environment PRIVATE ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(test_environment PRIVATE shardwise_runtime)
target_link_libraries(test_support INTERFACE $<TARGET_OBJECTS:test_environment>)
if(Catch2_VERSION VERSION_LESS 3)
  shardwise_precompile(test_headers Catch2::Catch2 HEADERS <catch2/catch.hpp>)
else()
  shardwise_precompile(test_headers Catch2::Catch2 HEADERS <catch2/catch_test_macros.hpp>)
endif()

# shardwise_tests(NAME FOLDER [QUICK] SOURCES...). `ctest -L quick` runs the suites whose cases take a moment each.
function(shardwise_tests name folder)
  cmake_parse_arguments(PARSE_ARGV 2 suite QUICK "" "")
  list(TRANSFORM suite_UNPARSED_ARGUMENTS PREPEND ${folder}/)
  add_library(${name}_cases OBJECT ${suite_UNPARSED_ARGUMENTS})
  target_link_libraries(${name}_cases PUBLIC test_support)
  shardwise_reuse_headers(${name}_cases test_headers)
  add_executable(${name}_tests)
  target_link_libraries(${name}_tests PRIVATE ${name}_cases)
  set(properties TIMEOUT 900)
  if(suite_QUICK)
    list(APPEND properties LABELS quick)
  endif()
  catch_discover_tests(${name}_tests TEST_PREFIX "${name}/" PROPERTIES ${properties})
endfunction()

shardwise_tests(plan runtime/plan QUICK executor_test.cpp plan_test.cpp simulator_test.cpp)
shardwise_tests(kernels runtime/kernels QUICK
  attention_test.cpp column_sums_test.cpp delta_net_test.cpp experts_test.cpp layers_test.cpp matmul_test.cpp
  moments_test.cpp optimizer_test.cpp tf32_test.cpp)
shardwise_tests(tasks runtime/kernels tasks_test.cpp)
shardwise_tests(system runtime QUICK cores_test.cpp disk_file_test.cpp files_test.cpp)
shardwise_tests(sharding sharding
  chains_test.cpp experts_test.cpp gradient_check_test.cpp gradients_test.cpp hosts_test.cpp inputs_test.cpp loops_test.cpp
  memory_test.cpp optimizers_test.cpp overruns_test.cpp packing_test.cpp planner_test.cpp prefixes_test.cpp races_test.cpp
  read_rows_test.cpp reproducible_test.cpp schedules_test.cpp seams_test.cpp strategies_test.cpp tiers_test.cpp tuning_test.cpp)
shardwise_tests(models models QUICK folder_test.cpp gpt2_test.cpp graph_test.cpp llama_test.cpp peft_test.cpp)
shardwise_tests(data data QUICK
  chat_test.cpp fields_test.cpp formats_test.cpp mixture_test.cpp rows_test.cpp stream_test.cpp tables_test.cpp
  splits_test.cpp targets_test.cpp tokenizer_test.cpp)
shardwise_tests(launch launch QUICK config_test.cpp sources_test.cpp trainer_test.cpp variants_test.cpp yaml_test.cpp)
shardwise_tests(fuzz fuzz mutations_test.cpp)
shardwise_tests(e2e e2e
  accidents_test.cpp answers_test.cpp bad_input_test.cpp bench_test.cpp comparing_test.cpp final_test.cpp gpu_test.cpp hosts_test.cpp
  keys_test.cpp library_test.cpp long_run.cpp memory_test.cpp monitors_test.cpp once_test.cpp outputs_test.cpp own_files_test.cpp
  planning_test.cpp program.cpp ranks_test.cpp reference_test.cpp results_test.cpp resume_test.cpp same_run_test.cpp
  text_test.cpp tiers_test.cpp trainer_test.cpp tuning_test.cpp warnings_test.cpp)

add_library(trials STATIC sharding/thread_ranks.cpp sharding/trial.cpp)
target_link_libraries(trials PUBLIC test_support shardwise_sharding shardwise_models)
add_library(parsers STATIC fuzz/parsers.cpp)
target_include_directories(parsers PUBLIC ${CMAKE_CURRENT_SOURCE_DIR})
target_link_libraries(parsers PUBLIC shardwise_launch_parsers)
target_link_libraries(fuzz_cases PUBLIC parsers)
add_executable(fuzzer EXCLUDE_FROM_ALL fuzz/fuzzer.cpp)  # the asan preset builds it
target_compile_definitions(fuzzer PRIVATE FIXTURES="${CMAKE_CURRENT_SOURCE_DIR}/fixtures")
target_link_libraries(fuzzer PRIVATE parsers -fsanitize=fuzzer)
if(SHARDWISE_SANITIZE MATCHES fuzzer)
  foreach(target plan_cases sharding_cases trials)
    target_compile_options(${target} PRIVATE -fno-sanitize=fuzzer-no-link)  # the fuzzer runs none of them
  endforeach()
endif()

# These tests' references are long loops. GCC 12 may crash on headers that were precompiled at another level.
target_compile_options(kernels_cases PRIVATE -O2)
set_target_properties(kernels_cases PROPERTIES DISABLE_PRECOMPILE_HEADERS ON)
target_link_libraries(sharding_cases PUBLIC trials)
target_link_libraries(models_cases PUBLIC trials)
target_link_libraries(data_cases PUBLIC shardwise_data PRIVATE zlib zstd)
target_link_libraries(launch_cases PUBLIC shardwise_launch)
target_compile_definitions(launch_cases PRIVATE CONFIGS="${PROJECT_SOURCE_DIR}/configs")
target_link_libraries(e2e_cases PUBLIC shardwise_launch trials)
foreach(preload call_log failing_disk)
  add_library(${preload} MODULE support/${preload}.cpp)
  target_link_libraries(${preload} PRIVATE ${CMAKE_DL_LIBS})
endforeach()
target_compile_definitions(e2e_cases PRIVATE
  PROGRAM="$<TARGET_FILE:shardwise>" MPIRUN="${MPIEXEC_EXECUTABLE}" CONFIGS="${PROJECT_SOURCE_DIR}/configs"
  CALL_LOG="$<TARGET_FILE:call_log>" FAILING_DISK="$<TARGET_FILE:failing_disk>")
add_dependencies(e2e_tests shardwise call_log failing_disk)
add_test(NAME "soak/a short one" COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/soak.py --kills 12 --seed 1 --program $<TARGET_FILE:shardwise>)
add_test(NAME "installed/the examples" COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/installed.sh ${PROJECT_BINARY_DIR})
set_tests_properties("soak/a short one" "installed/the examples" PROPERTIES TIMEOUT 900)

# launch/bundle.sh knows the layout of Open MPI 4.
execute_process(COMMAND ${MPIEXEC_EXECUTABLE} --version OUTPUT_VARIABLE mpi_version ERROR_QUIET)
if(mpi_version MATCHES "Open.* 4\\.")
  set(can_bundle TRUE)
  add_test(NAME "bundle/the quickstart in a bare root" COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/bundled.sh ${PROJECT_BINARY_DIR})
  set_tests_properties("bundle/the quickstart in a bare root" PROPERTIES TIMEOUT 900 SKIP_RETURN_CODE 77)
endif()

# So that the examples are compiled with our warnings, and linted.
file(GLOB examples CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/examples/*/*.cpp)
add_library(examples OBJECT ${examples})
set_target_properties(examples PROPERTIES UNITY_BUILD OFF)
target_link_libraries(examples PRIVATE shardwise::shardwise)

# The same again as a processor without AVX-512 runs it. On one of those, the tests above have done so.
if(TESTED_WITH_AVX512)
  add_test(NAME "kernels/all, with AVX2 only" COMMAND kernels_tests)
  add_test(NAME "e2e/PyTorch's numbers, with AVX2 only" COMMAND e2e_tests "[any processor]")
  set_tests_properties("kernels/all, with AVX2 only" "e2e/PyTorch's numbers, with AVX2 only"
    PROPERTIES ENVIRONMENT ONEDNN_MAX_CPU_ISA=AVX2 TIMEOUT 900)
endif()

if(SHARDWISE_HAS_CUDA)
  include(gpu_tests.cmake)
endif()
