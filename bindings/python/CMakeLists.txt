set(plugin_directory ${CMAKE_INSTALL_LIBDIR}/millpond)

add_library(millpond_relay MODULE relay.cc)
target_link_libraries(millpond_relay PRIVATE millpond_settings Threads::Threads)
set_target_properties(millpond_relay PROPERTIES
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${plugin_directory})
install(TARGETS millpond_relay DESTINATION ${plugin_directory})

# The package includes the sources of the PyTorch layer and baseline, and their headers.
set(package_directory ${PROJECT_BINARY_DIR}/${plugin_directory}/python/millpond)
function(millpond_add_to_package destination source_directory)
  list(TRANSFORM ARGN PREPEND ${source_directory}/)
  file(GLOB_RECURSE files CONFIGURE_DEPENDS RELATIVE ${source_directory} ${ARGN})
  foreach(file IN LISTS files)
    configure_file(${source_directory}/${file} ${package_directory}/${destination}/${file} COPYONLY)
  endforeach()
endfunction()
# The layer compiles every source in _torch, so a copy of a deleted source must not remain there.
file(REMOVE_RECURSE ${package_directory}/_torch)
millpond_add_to_package(. ${CMAKE_CURRENT_SOURCE_DIR}/millpond *.py py.typed)
millpond_add_to_package(_torch ${PROJECT_SOURCE_DIR}/bindings/torch *.cc *.h)
millpond_add_to_package(_torch ${PROJECT_SOURCE_DIR}/allocator/include c_api.h export.h)
millpond_add_to_package(_baseline ${PROJECT_SOURCE_DIR}/allocator/include *.h)
foreach(file allocators/allocator.h allocators/baseline.h allocators/torch.cc emulator/emulator.h)
  configure_file(${PROJECT_SOURCE_DIR}/bench/${file} ${package_directory}/_baseline/bench/${file} COPYONLY)
endforeach()

if(SKBUILD)
  install(DIRECTORY ${package_directory} DESTINATION ${SKBUILD_PLATLIB_DIR})
else()
  install(DIRECTORY ${package_directory} DESTINATION ${plugin_directory}/python PATTERN __pycache__ EXCLUDE)
endif()
