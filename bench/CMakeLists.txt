add_subdirectory(emulator)

file(READ testbed/kernels.ptx kernels)
file(CONFIGURE OUTPUT kernels.ptx.inc CONTENT [=[R"ptx(${kernels})ptx"]=])
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS testbed/kernels.ptx)

add_library(millpond_testbed STATIC
  emulator/load.cc emulator/shared_device.cc testbed/emulated.cc testbed/real.cc testbed/testbed.cc)
target_include_directories(millpond_testbed PUBLIC ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(millpond_testbed PUBLIC millpond millpond_loader absl::cleanup)
add_dependencies(millpond_testbed millpond_emulator)
# The Python package's path relative to lib/millpond. In a wheel, the package contains the binaries.
target_compile_definitions(millpond_testbed PRIVATE
                           MILLPOND_PACKAGE="$<IF:$<BOOL:${SKBUILD}>,../../..,python/millpond>")

add_library(millpond_bench STATIC
  allocators/allocator.cc allocators/baseline_module.cc replay/fit.cc replay/replay.cc replay/timing.cc
  trace/address_log.cc trace/csv.cc trace/failure_snapshot.cc trace/input.cc trace/pickle.cc
  trace/read.cc trace/rmm_log.cc trace/table.cc trace/torch_snapshot.cc trace/torch_stacks.cc
  trace/gpu_selection.cc trace/profile_events.cc trace/profile_stacks.cc trace/torch_profile.cc
  trace/trace.cc
  conv/bench.cc conv/job.cc conv/network.cc conv/runtime.cc)
target_link_libraries(millpond_bench PUBLIC millpond_testbed absl::flat_hash_map
                      nlohmann_json::nlohmann_json PRIVATE ZLIB::ZLIB)
target_compile_definitions(millpond_bench PRIVATE $<$<BOOL:${SKBUILD}>:MILLPOND_IS_WHEEL>)

include(allocators/baselines.cmake)

if(MILLPOND_BUILD_TESTS)
  add_library(millpond_loads STATIC generated/capacity_loss.cc generated/families.cc generated/load.cc)
  target_link_libraries(millpond_loads PUBLIC millpond_bench)
  add_executable(millpond_generated generated/main.cc)
  target_link_libraries(millpond_generated PRIVATE millpond_loads CLI11::CLI11)
  target_compile_options(millpond_generated PRIVATE -O0)  # CLI11 compiles three times as fast.
  add_executable(millpond_micro micro/calls.cc micro/threads.cc)
  target_link_libraries(millpond_micro PRIVATE millpond_bench benchmark::benchmark)
  add_dependencies(millpond_micro millpond_preload millpond_interposer)
  add_executable(millpond_probe gpu/probe.cc)
  target_link_libraries(millpond_probe PRIVATE millpond_bench)
  add_executable(millpond_suspend gpu/suspend.cc)
  target_link_libraries(millpond_suspend PRIVATE millpond_testbed nlohmann_json::nlohmann_json)
  add_executable(millpond_costs gpu/costs.cc)
  target_link_libraries(millpond_costs PRIVATE millpond_bench nlohmann_json::nlohmann_json)
endif()
