# Every library comes from the system; launch/packages.sh names the Debian and Ubuntu packages.
find_package(Threads REQUIRED)
find_package(Iconv REQUIRED)  # part of glibc, but a library of its own in conda
find_package(fmt REQUIRED)
find_package(nlohmann_json 3.10 REQUIRED)
find_package(CLI11 REQUIRED)
find_package(hwy 1.0 REQUIRED)
find_package(MPI REQUIRED COMPONENTS C)
find_package(OpenMP REQUIRED COMPONENTS CXX)

function(library_by_header target header name)
  find_path(${target}_INCLUDE_DIR ${header} REQUIRED)
  find_library(${target}_LIBRARY ${name} REQUIRED)
  add_library(${target} INTERFACE)
  target_include_directories(${target} SYSTEM INTERFACE ${${target}_INCLUDE_DIR})
  target_link_libraries(${target} INTERFACE ${${target}_LIBRARY} ${ARGN})
endfunction()

# Debian's package file for oneDNN demands OpenCL's development files, which its CPU engine does not need.
library_by_header(onednn oneapi/dnnl/dnnl.hpp dnnl ${OpenMP_CXX_LIBRARIES})
# These ship no CMake package on Debian.
library_by_header(hwloc hwloc.h hwloc)
library_by_header(xxhash xxhash.h xxhash)
library_by_header(pcre2 pcre2.h pcre2-8)
library_by_header(utf8proc utf8proc.h utf8proc)
library_by_header(zlib zlib.h z)
library_by_header(zstd zstd.h zstd)
