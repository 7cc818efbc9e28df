# Every library comes from the system. All that are missing are named at once, by their Debian and Ubuntu packages.
set(missing_packages "")

macro(require_package debian_package name)
  find_package(${name} ${ARGN} QUIET)
  if(NOT ${name}_FOUND)
    list(APPEND missing_packages ${debian_package})
  endif()
endmacro()

function(library_by_header debian_package target header name)
  find_path(${target}_INCLUDE_DIR ${header})
  find_library(${target}_LIBRARY ${name})
  if(NOT ${target}_INCLUDE_DIR OR NOT ${target}_LIBRARY)
    set(missing_packages ${missing_packages} ${debian_package} PARENT_SCOPE)
  endif()
  add_library(${target} INTERFACE)
  target_include_directories(${target} SYSTEM INTERFACE ${${target}_INCLUDE_DIR})
  target_link_libraries(${target} INTERFACE ${${target}_LIBRARY} ${ARGN})
endfunction()

find_package(Threads REQUIRED)
find_package(Iconv REQUIRED)  # part of glibc, but a library of its own in conda
find_package(OpenMP REQUIRED COMPONENTS CXX)
require_package(libfmt-dev fmt)
require_package(nlohmann-json3-dev nlohmann_json 3.10)
require_package(libcli11-dev CLI11)
require_package(libhwy-dev hwy 1.0)
require_package(libopenmpi-dev MPI COMPONENTS C)
# Debian's package file for oneDNN demands OpenCL's development files, which its CPU engine does not need.
library_by_header(libdnnl-dev onednn oneapi/dnnl/dnnl.hpp dnnl ${OpenMP_CXX_LIBRARIES})
# These ship no CMake package on Debian.
library_by_header(libhwloc-dev hwloc hwloc.h hwloc)
library_by_header(libxxhash-dev xxhash xxhash.h xxhash)
library_by_header(libpcre2-dev pcre2 pcre2.h pcre2-8)
library_by_header(libutf8proc-dev utf8proc utf8proc.h utf8proc)
library_by_header(zlib1g-dev zlib zlib.h z)
library_by_header(libzstd-dev zstd zstd.h zstd)
# The name of its CMake target differs between versions.
library_by_header(libyaml-cpp-dev yaml yaml-cpp/parser.h yaml-cpp)
if(SHARDWISE_PYTHON_PACKAGE)
  require_package(python3-dev Python 3.10 COMPONENTS Interpreter Development.Module)
endif()

if(missing_packages)
  list(JOIN missing_packages " " missing_packages)
  message(FATAL_ERROR "Building shardwise needs libraries that are missing or too old. On Debian or Ubuntu, run:\n"
    " apt-get install ${missing_packages}\n"
    "Without root, take them from conda-forge with environment.yml.")
endif()
