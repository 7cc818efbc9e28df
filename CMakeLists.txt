cmake_minimum_required(VERSION 3.22)
project(shardwise VERSION 0.1.0 LANGUAGES C CXX)

option(SHARDWISE_TESTS "Build the tests (needs Catch2)" OFF)
option(SHARDWISE_WERROR "Treat compiler warnings as errors" OFF)
set(SHARDWISE_SANITIZE "" CACHE STRING "Sanitizers, as for -fsanitize=")

include(cmake/compiler.cmake)
include(cmake/dependencies.cmake)
include(cmake/folder.cmake)

foreach(folder runtime offload sharding models data launch)
  add_subdirectory(${folder})
endforeach()

if(SHARDWISE_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
