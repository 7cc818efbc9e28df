# Precompiled headers, for a build that compiles file by file. A unity build reads each header only a few times anyway.

# shardwise_precompile(NAME LIBRARIES... HEADERS ...) precompiles a set of headers for other targets to reuse.
function(shardwise_precompile name)
  if(CMAKE_UNITY_BUILD)
    return()
  endif()
  cmake_parse_arguments(PARSE_ARGV 1 set "" "" HEADERS)
  file(CONFIGURE OUTPUT ${name}.cpp CONTENT "")
  add_library(${name} OBJECT ${CMAKE_CURRENT_BINARY_DIR}/${name}.cpp)
  target_link_libraries(${name} PRIVATE fmt::fmt nlohmann_json::nlohmann_json ${set_UNPARSED_ARGUMENTS})
  target_precompile_headers(${name} PRIVATE <algorithm> <chrono> <filesystem> <functional> <map> <memory> <random>
    <fmt/format.h> <nlohmann/json.hpp> ${set_HEADERS})
endfunction()

function(shardwise_reuse_headers target name)
  if(TARGET ${name})
    target_precompile_headers(${target} REUSE_FROM ${name})
  endif()
endfunction()

shardwise_precompile(common_headers)
