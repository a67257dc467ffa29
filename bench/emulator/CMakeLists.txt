set(output_directory ${CMAKE_INSTALL_LIBDIR}/millpond/emulator)

# Adds a library with the real library's soname that exports only the symbols matching `pattern`.
function(millpond_add_emulated_library target soname version_node pattern)
  add_library(${target} SHARED ${ARGN})
  set(script ${CMAKE_CURRENT_BINARY_DIR}/${target}.map)
  file(CONFIGURE OUTPUT ${script} CONTENT "${version_node} { global: ${pattern}; local: *; };")
  target_link_libraries(${target} PRIVATE millpond_settings Threads::Threads ${CMAKE_DL_LIBS})
  target_link_options(${target} PRIVATE LINKER:--version-script=${script} LINKER:-z,nodelete)
  set_target_properties(${target} PROPERTIES PREFIX "" SUFFIX "" OUTPUT_NAME ${soname}
    CXX_VISIBILITY_PRESET default INSTALL_RPATH $ORIGIN
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${output_directory})
  install(TARGETS ${target} DESTINATION ${output_directory})
endfunction()

# Stubs lack the real signatures, so they cannot share a translation unit with CUDA's headers.
set_source_files_properties(cudnn_stubs.cc driver_stubs.cc runtime_stubs.cc
                            PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)

millpond_add_emulated_library(millpond_emulated_driver libcuda.so.1 "" "cu*; MillpondEmulator*"
  contents.cc driver_stubs.cc driver_copies.cc driver_devices.cc driver_green_contexts.cc driver_kernels.cc
  driver_memory.cc driver_pools.cc driver_sharing.cc driver_streams.cc
  machine.cc memory.cc prices.cc race_detector.cc scheduler.cc shared_device.cc streams.cc)
millpond_add_emulated_library(millpond_emulated_runtime libcudart.so.13 libcudart.so.13
  "cuda*; __cuda*"
  runtime_stubs.cc runtime_devices.cc runtime_kernels.cc runtime_memory.cc runtime_streams.cc)
millpond_add_emulated_library(millpond_emulated_nvml libnvidia-ml.so.1 "" "nvml*" nvml.cc nvml_properties.cc)
millpond_add_emulated_library(millpond_emulated_cublas libcublas.so.13 libcublas.so.13 "cublas*"
  cublas.cc)
millpond_add_emulated_library(millpond_emulated_lt libcublasLt.so.13 libcublasLt.so.13 "cublasLt*"
  cublas_lt.cc)
millpond_add_emulated_library(millpond_emulated_cudnn libcudnn.so.9 libcudnn.so.9 "cudnn*"
  cudnn_stubs.cc cudnn_graph.cc cudnn_layers.cc cudnn_legacy.cc cudnn_model.cc)
millpond_add_emulated_library(millpond_emulated_nccl libnccl.so.2 "" "nccl*" nccl.cc)
millpond_add_emulated_library(millpond_exit_status libmillpond_exit_status.so "" "_exit; _Exit"
  exit_status.cc shared_device.cc)
add_custom_target(millpond_emulator)
add_dependencies(millpond_emulator millpond_exit_status)
foreach(name runtime nvml cublas lt cudnn nccl)
  target_link_libraries(millpond_emulated_${name} PRIVATE millpond_emulated_driver)
  add_dependencies(millpond_emulator millpond_emulated_${name})
endforeach()
# As in the real driver, reading thread-local state takes one load.
target_compile_options(millpond_emulated_driver PRIVATE -ftls-model=initial-exec)
# As in the real driver, internal calls bypass an interposer.
target_link_options(millpond_emulated_driver PRIVATE LINKER:-Bsymbolic-functions)
