# Language level, optimisation, warnings and sanitizers for every target.
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)  # the CUDA module links parts of the runtime
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
set(CMAKE_EXPORT_COMPILE_COMMANDS ON)
# -O3 buys nothing where the hot loops are vectorised by hand, and costs build time.
string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")

find_program(CCACHE ccache)
if(CCACHE AND NOT CMAKE_CXX_COMPILER_LAUNCHER)
  # Without these settings, ccache passes over every file that uses a precompiled header.
  set(CMAKE_CXX_COMPILER_LAUNCHER env CCACHE_SLOPPINESS=pch_defines,time_macros ${CCACHE})
endif()

# Without contraction, a multiply-add is fused only where the source says so, and bits do not follow the compiler.
set(options -Wall -Wextra -Wshadow -Wno-missing-field-initializers -ffp-contract=off -fno-semantic-interposition)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 13)
  list(APPEND options -Wno-restrict)  # GCC 12 raises it inside std::string (its bug 105329)
endif()
if(CMAKE_CXX_COMPILER_ID STREQUAL "Clang" AND SHARDWISE_SANITIZE MATCHES undefined)
  list(APPEND options -fsanitize-ignorelist=${PROJECT_SOURCE_DIR}/tests/support/ubsan.ignore)
endif()
if(SHARDWISE_WERROR)
  list(APPEND options -Werror)
endif()
add_compile_options("$<$<COMPILE_LANGUAGE:CXX>:${options}>")
if(SHARDWISE_SANITIZE)
  add_compile_options(-fsanitize=${SHARDWISE_SANITIZE} -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_link_options(-fsanitize=${SHARDWISE_SANITIZE})
endif()

if(SHARDWISE_TESTS)
  file(STRINGS /proc/cpuinfo TESTED_WITH_AVX512 REGEX avx512f LIMIT_COUNT 1)
endif()
