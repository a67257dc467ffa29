# Each baseline allocator is a separate module, built only if its released package is installed.
function(millpond_add_baseline name)
  cmake_parse_arguments(PARSE_ARGV 1 baseline NO_RUNTIME IF "HEADERS;LIBRARIES;DEFINITIONS")
  if(NOT EXISTS "${baseline_IF}")
    return()
  endif()
  set(target ${name}_baseline)
  add_library(${target} MODULE allocators/${name}.cc)
  target_include_directories(${target} SYSTEM BEFORE PRIVATE ${baseline_HEADERS})
  target_compile_definitions(${target} PRIVATE ${baseline_DEFINITIONS})
  target_link_libraries(${target} PRIVATE millpond millpond_settings ${baseline_LIBRARIES})
  if(NOT baseline_NO_RUNTIME)
    # Linked by soname only, so that the real CUDA runtime is used when the emulator is not loaded.
    target_link_libraries(${target} PRIVATE millpond_emulated_runtime)
  endif()
  target_compile_options(${target} PRIVATE -fno-sanitize=undefined)  # RMM's headers fail with it.
  target_link_options(${target} PRIVATE LINKER:-Bsymbolic-functions)
  list(TRANSFORM baseline_LIBRARIES REPLACE "/[^/]*$" "" OUTPUT_VARIABLE directories)
  set_target_properties(${target} PROPERTIES
    LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${CMAKE_INSTALL_LIBDIR}/millpond
    BUILD_WITH_INSTALL_RPATH ON INSTALL_RPATH "${directories}")
  add_dependencies(millpond_bench ${target})
endfunction()

set(rmm ${MILLPOND_WHEELS}/librmm)
set(logger ${MILLPOND_WHEELS}/rapids_logger)
millpond_add_baseline(rmm IF ${rmm}/lib64/librmm.so
  HEADERS ${rmm}/include ${rmm}/include/rapids ${logger}/include
  LIBRARIES ${rmm}/lib64/librmm.so ${logger}/lib64/librapids_logger.so
  DEFINITIONS LIBCUDACXX_ENABLE_EXPERIMENTAL_MEMORY_RESOURCE
              RMM_LOG_ACTIVE_LEVEL=RAPIDS_LOGGER_LOG_LEVEL_OFF)

# CUB has only headers, so it is the one baseline that is installed with the command.
find_path(cccl cub/util_allocator.cuh NO_CACHE NO_DEFAULT_PATH
          PATHS ${MILLPOND_WHEELS}/cccl/nvidia/cu13/include/cccl ${MILLPOND_CUDA_INCLUDE_DIR}/cccl)
# A manylinux wheel may not link the CUDA runtime, so LoadBaselineModule loads it.
millpond_add_baseline(cub NO_RUNTIME IF ${cccl} HEADERS ${cccl})
if(TARGET cub_baseline)
  set_target_properties(cub_baseline PROPERTIES INSTALL_RPATH $ORIGIN/..)
  install(TARGETS cub_baseline DESTINATION ${CMAKE_INSTALL_LIBDIR}/millpond)
  # The licence file of CCCL's wheel lacks CUB's notice, which is the header's first comment.
  file(READ ${cccl}/cub/util_allocator.cuh header)
  string(FIND "${header}" "#" notice_length)
  string(SUBSTRING "${header}" 0 ${notice_length} notice)
  file(CONFIGURE OUTPUT cub/LICENSE CONTENT "@notice@" @ONLY)
  millpond_install_license(cub ${CMAKE_CURRENT_BINARY_DIR}/cub/LICENSE)
  millpond_install_nvidia_license(nvidia_cuda_cccl ${cccl})
endif()

set(tensorflow ${MILLPOND_WHEELS}/tensorflow)
millpond_add_baseline(bfc IF ${tensorflow}/libtensorflow_framework.so.2
  HEADERS ${tensorflow}/include LIBRARIES ${tensorflow}/libtensorflow_framework.so.2)

# Without this module, the command compiles one for the importable PyTorch (_torch_baseline.py).
file(GLOB torch ${MILLPOND_WHEELS}/../torch-newest/lib/*/site-packages/torch)
millpond_add_baseline(torch IF ${torch}/lib/libc10_cuda.so
  HEADERS ${torch}/include LIBRARIES ${torch}/lib/libc10_cuda.so ${torch}/lib/libc10.so)
