# Makes the current source folder one library, shardwise_NAME.
#
# Its include path is a folder that holds only a link to it. So "models/families/gpt2.h" is found only by targets that
# link shardwise_models, and an include against the layering does not compile.
function(shardwise_folder name)
  set(include_root ${PROJECT_BINARY_DIR}/include/${name})
  file(MAKE_DIRECTORY ${include_root})
  file(CREATE_LINK ${CMAKE_CURRENT_SOURCE_DIR} ${include_root}/${name} SYMBOLIC)
  add_library(shardwise_${name} STATIC ${ARGN})
  target_include_directories(shardwise_${name} PUBLIC ${include_root})
  shardwise_reuse_headers(shardwise_${name} common_headers)
endfunction()

# Builds a script or a page into the program: `output` gets the file's text as a string literal.
function(shardwise_embed path output)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${path})
  file(READ ${path} text)
  file(CONFIGURE OUTPUT ${output} CONTENT [[R"embedded(@text@)embedded"]] @ONLY)
endfunction()
