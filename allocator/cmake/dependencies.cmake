# Each library comes from the system if it is there, and is fetched otherwise.
include(FetchContent)

# The path of each archive on GitHub, and its SHA-256.
set(millpond_archive_absl abseil/abseil-cpp/archive/refs/tags/20240722.0.tar.gz
    f50e5ac311a81382da7fa75b97310e4b9006474f9560ac46f54a9967f07d4ae3)
set(millpond_archive_CLI11 CLIUtils/CLI11/archive/refs/tags/v2.4.2.tar.gz
    f2d893a65c3b1324c50d4e682c0cdc021dd0477ae2c048544f39eed6654b699a)
set(millpond_archive_nlohmann_json nlohmann/json/archive/refs/tags/v3.11.3.tar.gz
    0d8ef5af7f9794e3263480193c491549b2ba6cc74bb018906202ada498a79406)
set(millpond_archive_ZLIB madler/zlib/archive/refs/tags/v1.3.2.tar.gz
    b99a0b86c0ba9360ec7e78c4f1e43b1cbdf1e6936c8fa0f6835c0cd694a495a1)
set(millpond_archive_GTest google/googletest/archive/refs/tags/v1.15.2.tar.gz
    7b42b4d6ed48810c5362c265a17faebe90dc2373c885e5216439d37927f02926)
set(millpond_archive_benchmark google/benchmark/archive/refs/tags/v1.9.1.tar.gz
    32131c08ee31eeff2c8968d7e874f3cb648034377dfc32a4c377fa8796d84981)

# Installs the licence notices, given as glob patterns, of a library that the binaries contain.
function(millpond_install_license library)
  file(GLOB files LIST_DIRECTORIES false ${ARGN})
  if(NOT files)
    message(FATAL_ERROR "No licence file of ${library} matches ${ARGN}")
  endif()
  set(directory ${CMAKE_INSTALL_DATADIR}/licenses/millpond)
  if(SKBUILD)
    set(directory ${SKBUILD_METADATA_DIR}/licenses)
  endif()
  install(FILES ${files} DESTINATION ${directory}/${library})
endfunction()

# Does so for headers in nvidia/cu13/include, if NVIDIA's wheel named `distribution` supplied them.
function(millpond_install_nvidia_license distribution include_directory)
  string(REGEX REPLACE "/nvidia/cu13/include.*" "" site_packages ${include_directory})
  file(GLOB metadata_directory ${site_packages}/${distribution}-*.dist-info)
  if(metadata_directory)
    millpond_install_license(${distribution} ${metadata_directory}/L* ${metadata_directory}/licenses/*)
  endif()
endfunction()

macro(millpond_require package target)
  if(NOT TARGET ${target} AND MILLPOND_USE_SYSTEM_LIBRARIES)
    find_package(${package} CONFIG QUIET)
  endif()
  if(NOT TARGET ${target})
    message(STATUS "Fetching ${package}")
    list(GET millpond_archive_${package} 0 archive_path)
    list(GET millpond_archive_${package} 1 archive_hash)
    FetchContent_Declare(${package} URL https://github.com/${archive_path} SYSTEM
                         URL_HASH SHA256=${archive_hash} DOWNLOAD_EXTRACT_TIMESTAMP OFF)
    FetchContent_MakeAvailable(${package})
    if(NOT ${package} MATCHES "GTest|benchmark")
      FetchContent_GetProperties(${package} SOURCE_DIR source_directory)
      millpond_install_license(${package} ${source_directory}/LICENSE*)
    endif()
  endif()
endmacro()

# What is fetched is linked in statically, and not installed.
set(CMAKE_POLICY_DEFAULT_CMP0077 NEW)
set(BUILD_SHARED_LIBS OFF)
set(ABSL_PROPAGATE_CXX_STD ON)
set(INSTALL_GTEST OFF)
set(BENCHMARK_ENABLE_TESTING OFF)
set(BENCHMARK_ENABLE_INSTALL OFF)
set(ZLIB_BUILD_SHARED OFF)
set(ZLIB_BUILD_TESTING OFF)
set(ZLIB_INSTALL OFF)

find_package(Threads REQUIRED)
millpond_require(absl absl::strings)
if(MILLPOND_BUILD_TOOLS OR MILLPOND_BUILD_TESTS)
  millpond_require(CLI11 CLI11::CLI11)
  millpond_require(nlohmann_json nlohmann_json::nlohmann_json)
  if(MILLPOND_USE_SYSTEM_LIBRARIES)
    find_package(ZLIB QUIET)  # Distributions install no CMake package for it.
  endif()
  millpond_require(ZLIB ZLIB::ZLIB)
  if(NOT TARGET ZLIB::ZLIB)
    add_library(ZLIB::ZLIB ALIAS zlibstatic)
  endif()
endif()
if(MILLPOND_BUILD_TESTS)
  millpond_require(GTest GTest::gmock)
  millpond_require(benchmark benchmark::benchmark)
endif()

# Only headers are needed: the driver is loaded at run time.
find_path(MILLPOND_CUDA_INCLUDE_DIR cudaTypedefs.h
          HINTS ${CUDAToolkit_ROOT} ENV CUDA_HOME ENV CUDA_PATH
          PATHS /usr/local/cuda /opt/cuda ${MILLPOND_WHEELS}/nvidia/cu13
          PATH_SUFFIXES include nvidia/cu13/include)
if(NOT MILLPOND_CUDA_INCLUDE_DIR)
  message(FATAL_ERROR "Millpond needs the headers of CUDA 12 or 13. Set CUDAToolkit_ROOT, or run "
                      "./dev build, which takes them from NVIDIA's wheels.")
endif()
if(NOT EXISTS ${MILLPOND_CUDA_INCLUDE_DIR}/nvtx3/nvToolsExt.h)
  message(STATUS "The CUDA headers lack nvtx3/, so profilers may not show Millpond's ranges")
endif()
millpond_install_nvidia_license(nvidia_cuda_runtime ${MILLPOND_CUDA_INCLUDE_DIR})
millpond_install_nvidia_license(nvidia_nvtx ${MILLPOND_CUDA_INCLUDE_DIR})
