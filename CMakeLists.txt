cmake_minimum_required(VERSION 3.25)
project(millpond VERSION 0.3.0 DESCRIPTION "A GPU caching memory allocator" LANGUAGES C CXX)

option(MILLPOND_BUILD_TOOLS "Build the emulator and the millpond command" ${PROJECT_IS_TOP_LEVEL})
option(MILLPOND_BUILD_TESTS "Build the tests and micro-benchmarks" OFF)
option(MILLPOND_USE_SYSTEM_LIBRARIES "Prefer installed libraries to fetched ones" ON)
set(MILLPOND_WHEELS "" CACHE PATH "A directory of unpacked wheels: CUDA's headers and the baselines")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "" FORCE)
endif()
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
# Set before the dependencies are added, so that no library exports their symbols.
set(CMAKE_CXX_VISIBILITY_PRESET hidden)
set(CMAKE_VISIBILITY_INLINES_HIDDEN ON)
include(GNUInstallDirs)
include(allocator/cmake/dependencies.cmake)

# Most of the compiler's time goes to the libraries' headers, so sources are compiled in batches.
if(NOT DEFINED CMAKE_UNITY_BUILD)
  set(CMAKE_UNITY_BUILD ON)
  set(CMAKE_UNITY_BUILD_BATCH_SIZE 16)
endif()
if(PROJECT_IS_TOP_LEVEL)
  # The build tree has the installed tree's shape, so programs find their libraries in both.
  set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${CMAKE_INSTALL_BINDIR})
  set(CMAKE_LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/${CMAKE_INSTALL_LIBDIR})
endif()

# What every source file of the project is compiled with.
add_library(millpond_settings INTERFACE)
target_include_directories(millpond_settings INTERFACE ${PROJECT_SOURCE_DIR} allocator/include)
target_include_directories(millpond_settings SYSTEM INTERFACE ${MILLPOND_CUDA_INCLUDE_DIR})
target_compile_definitions(millpond_settings INTERFACE MILLPOND_VERSION="${PROJECT_VERSION}")
target_compile_options(millpond_settings INTERFACE -Wall -Wextra -Wshadow
                       -Wno-missing-field-initializers -fno-plt)
if(SKBUILD)
  set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)  # For an Abseil outside the loader's default path.
endif()

add_subdirectory(allocator)
add_subdirectory(bindings/c)
add_subdirectory(bindings/torch)
if(MILLPOND_BUILD_TOOLS OR MILLPOND_BUILD_TESTS)
  add_subdirectory(bench)
  add_subdirectory(bindings/cli)
  add_subdirectory(bindings/preload)
  add_subdirectory(bindings/python)
endif()
if(MILLPOND_BUILD_TESTS)
  enable_testing()
  add_subdirectory(tests)
endif()
if(MILLPOND_BUILD_FUZZERS OR MILLPOND_BUILD_TESTS)  # The preset `fuzz` sets the first.
  add_subdirectory(tests/fuzz)
endif()
