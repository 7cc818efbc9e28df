# The same cases again on the CUDA back end: on the emulator, and with `ctest -C gpu` on real GPUs.
function(cuda_test name)
  cmake_parse_arguments(PARSE_ARGV 1 test "" "" "WITH")
  add_test(NAME "${name}" ${test_UNPARSED_ARGUMENTS} --warn NoAssertions)
  # These are among the longest, and a cost makes CTest start them first.
  set_tests_properties("${name}" PROPERTIES ENVIRONMENT "TEST_DEVICE=cuda;${test_WITH}" TIMEOUT 1800 COST 60
    FAIL_REGULAR_EXPRESSION "No tests ran")
endfunction()

file(CREATE_LINK ${PROJECT_BINARY_DIR}/libshardwise_cuda.so ${CMAKE_CURRENT_BINARY_DIR}/libshardwise_cuda.so SYMBOLIC)
cuda_test("gpu/kernels" CONFIGURATIONS gpu COMMAND kernels_tests "~[cpu only]~[.]")
cuda_test("gpu/runs" CONFIGURATIONS gpu COMMAND e2e_tests "[gpu]")
set_tests_properties("gpu/kernels" "gpu/runs" PROPERTIES RESOURCE_LOCK gpus)

add_library(gpu_profile_main OBJECT gpu/profile.cpp)
target_link_libraries(gpu_profile_main PUBLIC shardwise_launch timed_kernels)
add_executable(gpu_profile)
target_link_libraries(gpu_profile PRIVATE gpu_profile_main)
add_executable(with_loopback gpu/with_loopback.cpp)

add_library(empty_driver SHARED support/empty_driver.cpp)
set_target_properties(empty_driver PROPERTIES
  OUTPUT_NAME cuda SUFFIX .so.1 LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/empty_driver)
add_test(NAME "e2e/the real module" COMMAND e2e_tests "[module]")
set_tests_properties("e2e/the real module" PROPERTIES ENVIRONMENT "TEST_DRIVER=${CMAKE_CURRENT_BINARY_DIR}/empty_driver")

if(SHARDWISE_HAS_CUDNN)
  add_subdirectory(cudnn)
endif()

if(NOT TARGET emulator)
  return()
endif()
add_executable(emulated_kernels_tests)
target_link_libraries(emulated_kernels_tests PRIVATE emulator kernels_cases)
foreach(capability 75 80)
  cuda_test("emulated/kernels on sm_${capability}" COMMAND emulated_kernels_tests "~[cpu only]~[.]"
    WITH EMULATED_SM=${capability})
endforeach()

cuda_test("emulated/cuDNN's attention" COMMAND emulated_kernels_tests "[cudnn]" WITH EMULATED_SM=90)

emulated_kernels(faulty_kernels ${CMAKE_CURRENT_SOURCE_DIR}/emulator/faulty_kernels.cu)
add_executable(emulator_tests ${faulty_kernels}
  emulator/block_work_test.cpp emulator/collectives_test.cpp emulator/plans_test.cpp emulator/rules_test.cpp
  emulator/step_work_test.cpp)
target_link_libraries(emulator_tests PRIVATE emulator trials)
cuda_test("emulated/rules" COMMAND emulator_tests)
cuda_test("emulated/work on sm_75" COMMAND emulator_tests "[sm_75]" WITH EMULATED_SM=75)
cuda_test("emulated/collectives" COMMAND ${MPIEXEC_EXECUTABLE} --oversubscribe -np 2 $<TARGET_FILE:emulator_tests> "[two ranks]"
  WITH OMPI_ALLOW_RUN_AS_ROOT=1 OMPI_ALLOW_RUN_AS_ROOT_CONFIRM=1)

set(emulated TEST_PROGRAM=${PROJECT_BINARY_DIR}/shardwise-emulated)
set(eight_gpus ${emulated} TEST_GPUS=8 TEST_BF16=yes)
cuda_test("emulated/PyTorch's numbers" COMMAND e2e_tests "[gpu][any processor]" WITH ${eight_gpus})
cuda_test("emulated/other runs" COMMAND e2e_tests "[gpu]~[any processor]~[several ranks]" WITH ${eight_gpus})
cuda_test("emulated/several ranks" COMMAND e2e_tests "[several ranks]" WITH ${eight_gpus})
cuda_test("emulated/runs with cuDNN" COMMAND e2e_tests "[cudnn]" WITH ${eight_gpus} EMULATED_SM=90)
cuda_test("emulated/choice and failures" COMMAND e2e_tests "[emulated]" WITH ${emulated})

add_executable(emulated_gpu_profile)
target_link_libraries(emulated_gpu_profile PRIVATE emulator gpu_profile_main)
if(can_bundle)
  add_test(NAME "emulated/the GPU check" COMMAND ${CMAKE_CURRENT_SOURCE_DIR}/gpu/rehearse.sh ${PROJECT_BINARY_DIR})
  set_tests_properties("emulated/the GPU check" PROPERTIES TIMEOUT 1200 COST 60)
endif()
