# The module, libshardwise_cuda.so. Its host code is a library of its own, which the emulator links too.
add_library(shardwise_cuda_host OBJECT
  blocked_attention.cpp calls.cpp cuda_device.cpp cuda_kernels.cpp cudnn/attention.cpp deadline.cpp handles.cpp
  matmul.cpp module.cpp nccl_communicator.cpp)
target_include_directories(shardwise_cuda_host SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS} ${NCCL_INCLUDE_DIR})
target_link_libraries(shardwise_cuda_host PUBLIC shardwise_runtime CUDA::cublasLt)

# The emulator has its own cuDNN, and a test builds the real graphs without the rest.
if(SHARDWISE_HAS_CUDNN)
  add_library(shardwise_cudnn OBJECT cudnn/library.cpp)
  target_include_directories(shardwise_cudnn SYSTEM PRIVATE ${CUDNN_FRONTEND_INCLUDE_DIR} ${CUDNN_INCLUDE_DIR})
  target_compile_options(shardwise_cudnn PRIVATE $<$<CONFIG:Release>:-O1>)  # the frontend is slow to optimise
else()
  add_library(shardwise_cudnn OBJECT cudnn/missing.cpp)
endif()
target_include_directories(shardwise_cudnn SYSTEM PUBLIC ${CUDAToolkit_INCLUDE_DIRS})
target_link_libraries(shardwise_cudnn PUBLIC shardwise_runtime)
set_target_properties(shardwise_cudnn PROPERTIES UNITY_BUILD OFF)

set(kernels activation adamw copy cross_entropy delta_net grouped_matmul layer_norm lora momentum nf4 plain_matmul
  rope routing samples softmax statistics sums)
list(TRANSFORM kernels REPLACE "(.+)" "${CMAKE_CURRENT_SOURCE_DIR}/kernels/\\1.cu")

# Most of nvcc's time on a small kernel goes into CUDA's headers, so a unity build gives it all of those at once.
if(CMAKE_UNITY_BUILD)
  list(TRANSFORM kernels REPLACE ".+" "#include \"\\0\"\n")
  list(JOIN kernels "" includes)
  file(CONFIGURE OUTPUT small_kernels.cu CONTENT "@includes@" @ONLY)
  set(kernels ${CMAKE_CURRENT_BINARY_DIR}/small_kernels.cu)
endif()
foreach(name key_gradient query_gradient flash_forward)
  list(APPEND kernels ${CMAKE_CURRENT_SOURCE_DIR}/kernels/flash/${name}.cu)
endforeach()
set_property(GLOBAL PROPERTY SHARDWISE_CUDA_KERNELS ${kernels})

add_library(shardwise_cuda MODULE ${kernels})
set_target_properties(shardwise_cuda PROPERTIES UNITY_BUILD OFF)
target_link_libraries(shardwise_cuda PRIVATE shardwise_cuda_host shardwise_cudnn ${NCCL_LIBRARY})
target_link_options(shardwise_cuda PRIVATE LINKER:--as-needed,--no-undefined,--exclude-libs,ALL)
set_target_properties(shardwise_cuda PROPERTIES LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
# As on the CPU, a multiply-add is fused only where the source says so, and denormal numbers are flushed.
# The standard is an option because CMake 3.25 does not know that nvcc 13 has it.
target_compile_options(shardwise_cuda PRIVATE
  -std=c++20 --expt-relaxed-constexpr --fmad=false --ftz=true -Xptxas=--warn-on-spills,--warn-on-local-memory-usage)
if(SHARDWISE_WERROR)
  target_compile_options(shardwise_cuda PRIVATE --Werror=all-warnings)
endif()
set_target_properties(shardwise_cuda PROPERTIES CUDA_STANDARD_REQUIRED OFF)
