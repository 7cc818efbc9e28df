# The benchmarks' own programs. peers.py builds them; so does a build with the tests, to keep them compiling.
if(NOT SHARDWISE_TESTS)
  set_property(DIRECTORY PROPERTY EXCLUDE_FROM_ALL TRUE)
endif()

add_executable(shardwise-limits limits.cpp)
target_link_libraries(shardwise-limits PRIVATE shardwise_runtime)
add_executable(shardwise-kernel-rates kernel_rates.cpp)
target_link_libraries(shardwise-kernel-rates PRIVATE shardwise_runtime)
add_library(timed_kernels STATIC timed_kernels.cpp)
target_link_libraries(timed_kernels PUBLIC shardwise_runtime)
target_include_directories(timed_kernels PUBLIC ${PROJECT_SOURCE_DIR}/tests)
add_executable(shardwise-profile profile.cpp)
target_link_libraries(shardwise-profile PRIVATE shardwise_launch timed_kernels)
set_target_properties(shardwise-kernel-rates shardwise-limits shardwise-profile
  PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
