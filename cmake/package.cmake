# The program and the C++ library for `cmake --install`, and Debian packages through `cpack`. The CUDA module is a
# package of its own, so that the other installs without NVIDIA's libraries.
include(CMakePackageConfigHelpers)

install(TARGETS shardwise RUNTIME DESTINATION bin)
install(TARGETS shardwise_library EXPORT shardwise LIBRARY DESTINATION lib)
install(DIRECTORY ${public_folder} DESTINATION include)
install(EXPORT shardwise NAMESPACE shardwise:: FILE shardwise-config.cmake DESTINATION lib/cmake/shardwise)
write_basic_package_version_file(shardwise-config-version.cmake COMPATIBILITY AnyNewerVersion)
install(FILES ${PROJECT_BINARY_DIR}/shardwise-config-version.cmake DESTINATION lib/cmake/shardwise)

set(CPACK_GENERATOR DEB)
set(CPACK_PACKAGE_CONTACT "The shardwise developers")
set(CPACK_PACKAGE_DESCRIPTION
  "Trains models across processors and GPUs, with sharding, offload and recompute, and knows a run's memory before it starts.")
set(CPACK_STRIP_FILES ON)
set(CPACK_DEB_COMPONENT_INSTALL ON)
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION science)
set(CPACK_DEBIAN_MAIN_PACKAGE_NAME shardwise)
set(CPACK_DEBIAN_MAIN_PACKAGE_SHLIBDEPS ON)
set(CPACK_DEBIAN_MAIN_PACKAGE_DEPENDS "openmpi-bin, python3-jinja2")
set(CPACK_DEBIAN_MAIN_PACKAGE_SUGGESTS shardwise-cuda)
set(CPACK_DEBIAN_CUDA_PACKAGE_DEPENDS "shardwise (= ${PROJECT_VERSION})")
# These are the names in NVIDIA's own repository. Other ways to install the libraries have other names, or none.
set(CPACK_DEBIAN_CUDA_PACKAGE_RECOMMENDS "libcublas-${CUDAToolkit_VERSION_MAJOR}-${CUDAToolkit_VERSION_MINOR}, libnccl2")
include(CPack)
