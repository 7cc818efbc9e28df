# The emulator, and shardwise-emulated: the program with the emulator in place of the CUDA module.
find_program(EMULATOR_COMPILER NAMES clang++-19 clang++-20 clang++-21)
find_package(Boost CONFIG QUIET COMPONENTS context)
if(NOT EMULATOR_COMPILER OR NOT TARGET Boost::context)
  message(STATUS "Building without the GPU emulator, which needs clang++-19 and Boost.Context.")
  return()
endif()

# Each access must be one that the source has, so nothing is vectorised. clang-tidy reads the file too.
set(flags -x c++ -std=c++20 -O2 -fPIC -mavx2 -mfma -ffp-contract=off -fno-math-errno -fno-strict-aliasing
  -fno-vectorize -fno-slp-vectorize -Wall -Wno-unknown-pragmas -Wno-pass-failed
  -I${CMAKE_CURRENT_SOURCE_DIR}/include -I${PROJECT_SOURCE_DIR}/tests -I${PROJECT_BINARY_DIR}/include/runtime)
list(TRANSFORM CUDAToolkit_INCLUDE_DIRS PREPEND -isystem OUTPUT_VARIABLE cuda_headers)
file(GENERATE OUTPUT compile_flags.txt CONTENT "$<JOIN:${flags};${cuda_headers},\n>\n")
file(WRITE ${CMAKE_CURRENT_BINARY_DIR}/sources.txt "")  # for clang-tidy, the files that emulated_kernels() is given
set_property(GLOBAL PROPERTY EMULATED_KERNEL_FLAGS ${flags} ${cuda_headers})

# Compiles .cu files as C++, with a call into accesses.cpp before each load and store.
function(emulated_kernels objects)
  get_property(flags GLOBAL PROPERTY EMULATED_KERNEL_FLAGS)
  foreach(source ${ARGN})
    file(APPEND ${PROJECT_BINARY_DIR}/tests/emulator/sources.txt "${source}\n")
    cmake_path(GET source STEM name)
    set(object ${CMAKE_CURRENT_BINARY_DIR}/${name}.cu.o)
    add_custom_command(OUTPUT ${object} DEPENDS ${source} DEPFILE ${object}.d VERBATIM
      COMMAND ${CMAKE_CXX_COMPILER_LAUNCHER} ${EMULATOR_COMPILER} ${flags} -fsanitize=thread,alignment
        -fno-sanitize-recover=alignment -fno-sanitize-thread-func-entry-exit -fno-sanitize-thread-atomics
        -MD -MF ${object}.d -c ${source} -o ${object})
    list(APPEND all ${object})
  endforeach()
  set(${objects} ${all} PARENT_SCOPE)
endfunction()

get_property(sources GLOBAL PROPERTY SHARDWISE_CUDA_KERNELS)
emulated_kernels(objects ${sources})
add_library(emulated_kernels STATIC ${objects})
set_target_properties(emulated_kernels PROPERTIES LINKER_LANGUAGE CXX)

# Objects, so that its installed_cuda() and its parts of cuBLASLt are taken before the libraries'.
add_library(emulator_objects OBJECT
  accesses.cpp cublas.cpp cudnn.cpp faults.cpp grid.cpp machine.cpp memory.cpp nccl.cpp runtime.cpp streams.cpp warp.cpp)
target_include_directories(emulator_objects PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_link_libraries(emulator_objects PUBLIC shardwise_cuda_host Boost::context MPI::MPI_C)
target_compile_definitions(emulator_objects PRIVATE OMPI_SKIP_MPICXX MPICH_SKIP_MPICXX)
target_compile_options(emulator_objects PRIVATE -O3 -mavx2 -mf16c)

add_library(emulator INTERFACE)
target_sources(emulator INTERFACE $<TARGET_OBJECTS:emulator_objects> $<TARGET_OBJECTS:shardwise_cuda_host>)
target_link_libraries(emulator INTERFACE emulated_kernels emulator_objects)

add_executable(shardwise-emulated)
target_link_libraries(shardwise-emulated PRIVATE shardwise_main emulator)
set_target_properties(shardwise-emulated PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR})
