file(GLOB fuzzers CONFIGURE_DEPENDS *_fuzz.cc)

if(NOT MILLPOND_BUILD_FUZZERS)
  # Not built by default. It provides compile commands for clang-tidy.
  add_library(millpond_fuzz_sources OBJECT EXCLUDE_FROM_ALL ${fuzzers} trace_properties.cc)
  target_link_libraries(millpond_fuzz_sources PRIVATE millpond_bench GTest::gmock)
  set_target_properties(millpond_fuzz_sources PROPERTIES UNITY_BUILD OFF)
  return()
endif()

# The parsers are separate libraries, so that their fuzzers link neither the pool nor the emulator.
set(root ${PROJECT_SOURCE_DIR})
add_library(fuzzed_options STATIC ${root}/allocator/base/options.cc ${root}/allocator/base/size.cc)
target_link_libraries(fuzzed_options PUBLIC millpond_settings absl::strings absl::str_format)

add_library(fuzzed_ipc STATIC ${root}/allocator/ipc/protocol.cc)
target_link_libraries(fuzzed_ipc PUBLIC millpond_settings absl::strings absl::str_format)

file(GLOB trace_sources CONFIGURE_DEPENDS ${root}/bench/trace/*.cc)
add_library(fuzzed_traces STATIC ${trace_sources} trace_properties.cc)
target_link_libraries(fuzzed_traces PUBLIC fuzzed_options absl::flat_hash_map
                      nlohmann_json::nlohmann_json ZLIB::ZLIB)

file(GLOB log_sources CONFIGURE_DEPENDS ${root}/bindings/cli/doctor/log/*.cc)
add_library(fuzzed_doctor STATIC ${log_sources} ${root}/allocator/base/causes.cc
            ${root}/bindings/cli/doctor/output.cc)
target_link_libraries(fuzzed_doctor PUBLIC fuzzed_options nlohmann_json::nlohmann_json)

find_package(GTest REQUIRED)
add_library(fuzzed_pool STATIC ../support/fixture.cc ../support/random_program.cc
            ../support/random_program_suspend.cc)
target_link_libraries(fuzzed_pool PUBLIC millpond_testbed GTest::gmock)

foreach(source IN LISTS fuzzers)
  cmake_path(GET source FILENAME file)
  string(REPLACE _fuzz.cc "" name ${file})
  if(name MATCHES "^(options|ipc)$")
    set(fuzzed fuzzed_${name})
  elseif(name MATCHES "^(table|pickle|snapshot)$")
    set(fuzzed fuzzed_traces)
  elseif(name STREQUAL log)
    set(fuzzed fuzzed_doctor)
  else()
    set(fuzzed fuzzed_pool)
  endif()
  add_executable(fuzz_${name} ${source})
  target_link_libraries(fuzz_${name} PRIVATE ${fuzzed})
  target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
endforeach()
