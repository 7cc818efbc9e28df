# What every installation has, be it by `cmake --install`, a Debian package or pip.
set(CMAKE_INSTALL_DEFAULT_COMPONENT_NAME main)
# Libraries from outside the system's folders, such as a conda environment's, are found again where they were.
set_target_properties(shardwise shardwise_library PROPERTIES INSTALL_RPATH_USE_LINK_PATH TRUE)
install(DIRECTORY configs examples DESTINATION share/shardwise USE_SOURCE_PERMISSIONS PATTERN __pycache__ EXCLUDE)
install(DIRECTORY docs DESTINATION share/doc/shardwise)
install(FILES README.md CHANGELOG.md LICENSE DESTINATION share/doc/shardwise)
if(SHARDWISE_HAS_CUDA)
  set_target_properties(shardwise_cuda PROPERTIES INSTALL_RPATH_USE_LINK_PATH TRUE)
  install(TARGETS shardwise_cuda LIBRARY DESTINATION lib/shardwise COMPONENT cuda)
endif()
