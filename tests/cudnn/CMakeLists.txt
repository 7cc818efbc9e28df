# Our graphs in the real cuDNN. Its driver is driver.cpp, in front of a renamed copy of the toolkit's stub.
find_library(CUDNN_LIBRARY NAMES libcudnn.so.9 HINTS ${CUDAToolkit_LIBRARY_DIR} ${CUDNN_INCLUDE_DIR}/../lib REQUIRED)
find_file(CUDA_DRIVER_STUB libcuda.so HINTS ${CUDAToolkit_LIBRARY_DIR}/stubs NO_DEFAULT_PATH REQUIRED)
find_program(PATCHELF patchelf REQUIRED)
set(here ${CMAKE_CURRENT_BINARY_DIR})
execute_process(COMMAND ${PATCHELF} --set-soname libstub.so --output ${here}/libstub.so ${CUDA_DRIVER_STUB}
  COMMAND_ERROR_IS_FATAL ANY)
add_library(cudnn_driver SHARED driver.cpp)
target_link_libraries(cudnn_driver PRIVATE -Wl,--no-as-needed ${here}/libstub.so)
set_target_properties(cudnn_driver PROPERTIES OUTPUT_NAME cuda SUFFIX .so.1)

add_executable(cudnn_tests graphs_test.cpp)
target_link_libraries(cudnn_tests PRIVATE test_support shardwise_cudnn)
add_dependencies(cudnn_tests cudnn_driver)
cmake_path(GET CUDNN_LIBRARY PARENT_PATH cudnn_folder)
add_test(NAME "cudnn/our graphs in the real library" COMMAND cudnn_tests)
set_tests_properties("cudnn/our graphs in the real library" PROPERTIES TIMEOUT 900 COST 60
  ENVIRONMENT "LD_LIBRARY_PATH=${here}:${cudnn_folder}:${CUDAToolkit_LIBRARY_DIR}")

file(WRITE ${here}/broken/libcudnn.so.9 "")
add_test(NAME "cudnn/a library that does not load" COMMAND cudnn_tests "[missing]")
set_tests_properties("cudnn/a library that does not load" PROPERTIES ENVIRONMENT "LD_LIBRARY_PATH=${here}/broken")
