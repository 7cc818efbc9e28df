# libshardwise and its headers, for find_package(shardwise). Its own dependencies stay behind it.

# All that is public, and so promised. They include only each other and the standard library.
set(public_headers
  launch/observer.h launch/trainer.h models/layer.h models/layers.h models/prediction_objective.h models/unit_graph.h
  runtime/delta_net_kernels.h runtime/expert_kernels.h runtime/sample_loss.h
  runtime/layer_kernels.h runtime/model.h runtime/objective.h runtime/optimizer.h runtime/samples.h runtime/tensor.h
  sharding/gradient_check.h)

# Users get them in one folder, since names such as models/ would clash with their own.
set(public_folder ${PROJECT_BINARY_DIR}/public/shardwise)
set(umbrella "// The whole interface of shardwise.\n#pragma once\n\n")
foreach(header ${public_headers})
  cmake_path(GET header FILENAME name)
  file(READ ${PROJECT_SOURCE_DIR}/${header} text)
  string(REGEX REPLACE "#include \"[a-z]+/" "#include \"shardwise/" text "${text}")
  file(CONFIGURE OUTPUT ${public_folder}/${name} CONTENT "@text@" @ONLY)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${header})
  string(APPEND umbrella "#include \"shardwise/${name}\"\n")
endforeach()
file(CONFIGURE OUTPUT ${public_folder}/shardwise.h CONTENT "@umbrella@" @ONLY)

list(TRANSFORM folders REPLACE ".+" "$<TARGET_OBJECTS:shardwise_\\0>" OUTPUT_VARIABLE all_objects)
add_library(shardwise_library SHARED ${all_objects})
add_library(shardwise::shardwise ALIAS shardwise_library)
target_link_libraries(shardwise_library PRIVATE shardwise_launch)
target_compile_features(shardwise_library INTERFACE cxx_std_20)
target_include_directories(shardwise_library INTERFACE
  $<BUILD_INTERFACE:${PROJECT_BINARY_DIR}/public> $<INSTALL_INTERFACE:include>)
# Source stays compatible from release to release, but a program is compiled again for each.
set_target_properties(shardwise_library PROPERTIES
  OUTPUT_NAME shardwise EXPORT_NAME shardwise SOVERSION ${PROJECT_VERSION} LINKER_LANGUAGE CXX)
