# The bench reaches the driver through the same loader, which the shared library hides.
add_library(millpond_loader STATIC base/causes.cc base/mutex.cc driver/api.cc driver/context.cc driver/nvml.cc driver/nvml_process.cc
            platform/child_process.cc platform/process.cc platform/shared_library.cc driver/cublas_api.cc driver/cudnn_api.cc)
target_link_libraries(millpond_loader PUBLIC millpond_settings absl::cleanup absl::strings absl::str_format
                      Threads::Threads ${CMAKE_DL_LIBS})

# No CUDA and no lock, so that unit tests link it directly.
add_library(millpond_heap STATIC
  heap/allocated_block_map.cc heap/bins.cc heap/free_block_snapshot.cc heap/heap.cc
  policy/cache_decay.cc policy/growth_policy.cc policy/memory_budget.cc)
target_link_libraries(millpond_heap PUBLIC millpond_settings)

add_library(millpond SHARED
  base/client.cc base/options.cc base/size.cc
  platform/background_thread.cc platform/exceptions.cc platform/local_socket.cc
  platform/memory_file.cc platform/process_info.cc platform/profiler_range.cc
  pages/alias_table.cc pages/page_heap.cc pages/page_mapper.cc pages/page_selection.cc
  streams/capture_tracker.cc streams/context_events.cc streams/stream_identity.cc
  streams/stream_registry.cc streams/stream_timeline.cc streams/stream_use_tracker.cc
  diagnostics/event_dispatcher.cc diagnostics/failure_snapshot.cc diagnostics/oom_message.cc
  diagnostics/snapshot_files.cc diagnostics/trace_recorder.cc
  cache/central_cache.cc cache/central_cache_memory.cc cache/central_cache_queries.cc
  cache/central_cache_reuse.cc
  memory/device_state.cc memory/pool_memory.cc memory/pool_memory_release.cc
  ipc/addresses.cc ipc/control_server.cc ipc/exports.cc ipc/imports.cc ipc/peers.cc ipc/protocol.cc
  ipc/request_loop.cc ipc/control_client.cc memory/process_quota.cc pool/control_requests.cc
  pool/default_pools.cc pool/idle_releaser.cc pool/pool.cc pool/pool_impl.cc pool/pool_registry.cc
  pool/private_pool.cc pool/reclaimer.cc pool/slow_path.cc
  platform/host_memory.cc pages/host_store.cc pages/page_heap_suspend.cc pages/page_mapper_host.cc
  cache/central_cache_tags.cc memory/pool_memory_overflow.cc memory/pool_memory_suspend.cc
  pool/slow_path_overflow.cc pool/suspender.cc
  libraries/convolutions.cc libraries/graph_planner.cc libraries/guard.cc libraries/handle_pool.cc
  libraries/legacy_planner.cc libraries/libraries.cc libraries/plan_cache.cc libraries/shape.cc
  libraries/statuses.cc libraries/workspace_allocator.cc)
millpond_require(nlohmann_json nlohmann_json::nlohmann_json)
target_link_libraries(millpond PRIVATE nlohmann_json::nlohmann_json)  # Headers alone.
add_library(millpond::millpond ALIAS millpond)
target_compile_features(millpond PRIVATE cxx_std_20)
target_include_directories(millpond PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include>
  $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(millpond PRIVATE millpond_loader millpond_heap absl::cleanup
                      absl::flat_hash_map absl::flat_hash_set absl::inlined_vector)
# nodelete: the driver and the exit handlers keep pointers into the library.
target_link_options(millpond PRIVATE LINKER:-z,nodelete LINKER:-Bsymbolic-functions
                    LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/cmake/exports.map)

# While the major version is 0, each minor version may break the API and the ABI.
if(PROJECT_VERSION_MAJOR EQUAL 0)
  set(abi_version 0.${PROJECT_VERSION_MINOR})
  set(compatibility SameMinorVersion)
else()
  set(abi_version ${PROJECT_VERSION_MAJOR})
  set(compatibility SameMajorVersion)
endif()
set_target_properties(millpond PROPERTIES VERSION ${PROJECT_VERSION} SOVERSION ${abi_version})

if(SKBUILD)
  # A wheel cannot contain symbolic links, so a linker script resolves -lmillpond.
  set_target_properties(millpond PROPERTIES VERSION ${abi_version})
  set(namelink_option NAMELINK_SKIP)
  file(CONFIGURE OUTPUT linker_script CONTENT "INPUT(libmillpond.so.${abi_version})\n")
  install(FILES ${CMAKE_CURRENT_BINARY_DIR}/linker_script TYPE LIB RENAME libmillpond.so)
endif()

include(CMakePackageConfigHelpers)
set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/millpond)
write_basic_package_version_file(millpond-config-version.cmake COMPATIBILITY ${compatibility})
install(TARGETS millpond EXPORT millpond LIBRARY ${namelink_option})
install(DIRECTORY include/ TYPE INCLUDE)
install(EXPORT millpond NAMESPACE millpond:: FILE millpond-config.cmake DESTINATION ${package_dir})
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/millpond-config-version.cmake DESTINATION ${package_dir})

# The prefix is relative to the file, so that `cmake --install --prefix` can change it.
file(RELATIVE_PATH pkgconfig_to_prefix ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig ${CMAKE_INSTALL_PREFIX})
configure_file(cmake/millpond.pc.in millpond.pc @ONLY)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/millpond.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
