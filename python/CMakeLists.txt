# The native part of the Python package. pip installs all of it into the package's own folder.
find_package(nanobind 3 CONFIG REQUIRED)

# The package chooses at import between PyPI's Open MPI and a cluster's, which must share one ABI.
include(CheckSymbolExists)
set(CMAKE_REQUIRED_LIBRARIES MPI::MPI_C)
check_symbol_exists(OPEN_MPI mpi.h SHARDWISE_HAS_OPEN_MPI)
if(NOT SHARDWISE_HAS_OPEN_MPI)
  message(FATAL_ERROR "The Python package needs Open MPI, but ${MPI_C_COMPILER} belongs to another MPI. "
    "Put Open MPI's mpicc first on the PATH, or build the program alone with CMake.")
endif()

nanobind_add_module(shardwise_python NB_SUPPRESS_WARNINGS bridge.cpp core.cpp)
target_compile_options(nanobind-static PRIVATE -w)  # our warnings are not for its code
target_link_libraries(shardwise_python PRIVATE shardwise_library fmt::fmt nlohmann_json::nlohmann_json)
target_include_directories(shardwise_python PRIVATE ${PROJECT_SOURCE_DIR})
set_target_properties(shardwise_python PROPERTIES OUTPUT_NAME _core INSTALL_RPATH $ORIGIN/lib UNITY_BUILD OFF)
install(TARGETS shardwise_python LIBRARY DESTINATION .)
install(TARGETS shardwise_library LIBRARY DESTINATION lib NAMELINK_SKIP)

if(SHARDWISE_HAS_CUDA)
  add_dependencies(shardwise_python shardwise_cuda)
  # NVIDIA's wheels lie beside this package. CUDA 13's libraries share a folder, and CUDA 12's have one each.
  set(nvidia cu13 cublas nccl cudnn)
  list(TRANSFORM nvidia REPLACE ".+" "$ORIGIN/../../../nvidia/\\0/lib")
  set_target_properties(shardwise_cuda PROPERTIES INSTALL_RPATH "${nvidia}")
endif()
