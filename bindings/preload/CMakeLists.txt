add_library(millpond_preload MODULE shim.cc)
target_link_libraries(millpond_preload PRIVATE millpond_settings ${CMAKE_DL_LIBS})
# dlsym requires a tail call, and a sanitizer runtime must not be preloaded into other programs.
target_compile_options(millpond_preload PRIVATE -O2 -foptimize-sibling-calls -fno-exceptions -fno-sanitize=all)
target_link_options(millpond_preload PRIVATE -fno-sanitize=all LINKER:--as-needed)

add_library(millpond_interposer MODULE callers.cc driver_pools.cc fatal_signals.cc devices.cc oom_retry.cc interposer.cc
            messages.cc pointer_queries.cc stream_ordered.cc synchronous.cc synchronous_blocks.cc sharing.cc streams.cc)
target_link_libraries(millpond_interposer PRIVATE millpond millpond_loader absl::flat_hash_map absl::function_ref)
target_link_options(millpond_interposer PRIVATE LINKER:-z,nodelete
                    LINKER:-soname,libmillpond_interposer.so)

set(plugin_directory ${CMAKE_INSTALL_LIBDIR}/millpond)
set_target_properties(millpond_preload millpond_interposer PROPERTIES
                      LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${plugin_directory})
set_target_properties(millpond_interposer PROPERTIES INSTALL_RPATH $ORIGIN/..)
install(TARGETS millpond_preload millpond_interposer DESTINATION ${plugin_directory})
add_dependencies(millpond_cli millpond_preload millpond_interposer)
