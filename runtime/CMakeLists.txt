shardwise_folder(runtime
  communicator.cpp deferred_failure.cpp first_ranks.cpp gpu.cpp kernels.cpp model.cpp tensor.cpp tuning.cpp weights.cpp
  check/kernel_check.cpp check/kernel_harness.cpp check/layer_checks.cpp check/model_check.cpp check/shape_check.cpp
  collectives/collectives.cpp collectives/hosts.cpp collectives/team.cpp collectives/tree.cpp
  cpu/arithmetic.cpp cpu/cores.cpp cpu/cpu_device.cpp cpu/cpu_kernels.cpp cpu/disk_file.cpp cpu/gemm.cpp
  cpu/host_limits.cpp cpu/numa.cpp cpu/streams.cpp cpu/thread_pool.cpp cpu/workers.cpp
  io/encoding.cpp io/file.cpp io/hash.cpp io/json.cpp io/json_reader.cpp io/process.cpp io/python.cpp
  io/safetensors.cpp io/steady_file.cpp io/text.cpp io/value_rules.cpp io/yaml.cpp
  mpi/mpi_communicator.cpp
  numerics/elements.cpp numerics/nf4.cpp
  plan/executor.cpp plan/placement.cpp plan/plan.cpp plan/simulator.cpp plan/timeline.cpp plan/waits.cpp)
target_link_libraries(shardwise_runtime
  PUBLIC fmt::fmt nlohmann_json::nlohmann_json Threads::Threads
  PRIVATE hwloc hwy::hwy Iconv::Iconv onednn xxhash yaml MPI::MPI_C ${CMAKE_DL_LIBS})
target_compile_definitions(shardwise_runtime PRIVATE OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX
  PUBLIC SHARDWISE_VERSION="${PROJECT_VERSION}")
# AVX2 is the kernels' floor. Highway adds an AVX-512 copy, and the choice is made at run time.
set_source_files_properties(cpu/cpu_kernels.cpp PROPERTIES SKIP_PRECOMPILE_HEADERS ON
  COMPILE_OPTIONS "-mavx2;-mfma;-mf16c;-mbmi;-mbmi2;-maes;-mpclmul")
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  # A loop's body stands twice, for whole vectors and for the tail, and GCC would rather call it than inline it.
  set_property(SOURCE cpu/cpu_kernels.cpp APPEND PROPERTY COMPILE_OPTIONS -finline-limit=1000)
endif()
if(SHARDWISE_SANITIZE MATCHES fuzzer)
  # No parser runs a kernel, and counting their branches would slow the tests that share this build.
  set_property(SOURCE cpu/cpu_kernels.cpp APPEND PROPERTY COMPILE_OPTIONS -fno-sanitize=fuzzer-no-link)
endif()
if(SHARDWISE_SANITIZE AND SHARDWISE_TESTS AND NOT TESTED_WITH_AVX512)
  # No test could run the AVX-512 copy, and it is the slower one to compile.
  set_property(SOURCE cpu/cpu_kernels.cpp APPEND PROPERTY COMPILE_DEFINITIONS SHARDWISE_AVX2_ONLY)
endif()
# The emulator replaces gpu.cpp when it is linked. GCC warns of a private type in gemm.cpp once that file is included.
set_source_files_properties(gpu.cpp cpu/gemm.cpp PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

if(SHARDWISE_HAS_CUDA)
  add_subdirectory(cuda)
endif()
