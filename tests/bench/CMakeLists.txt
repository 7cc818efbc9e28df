# The benchmarks' own programs. peers.py builds them; so does a build with the tests, to keep them compiling.
if(NOT SHARDWISE_TESTS)
  set_property(DIRECTORY PROPERTY EXCLUDE_FROM_ALL TRUE)
endif()

add_executable(shardwise-limits limits.cpp)
target_link_libraries(shardwise-limits PRIVATE shardwise_runtime)
add_executable(shardwise-profile profile.cpp timed_kernels.cpp)
target_link_libraries(shardwise-profile PRIVATE shardwise_launch)
target_include_directories(shardwise-profile PRIVATE ${PROJECT_SOURCE_DIR}/tests)
set_target_properties(shardwise-limits shardwise-profile PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
