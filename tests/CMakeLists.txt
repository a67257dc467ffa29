add_executable(millpond_tests
  support/fixture.cc support/random_program.cc support/random_program_suspend.cc
  heap/heap_test.cc
  pool/blocks_test.cc pool/fault_injection_test.cc pool/slow_path_test.cc pool/limits_test.cc pool/random_test.cc
  pool/clients_test.cc pool/graphs_test.cc pool/capture_safety_test.cc pool/idle_release_test.cc 
  policy/cache_decay_test.cc policy/growth_policy_test.cc policy/memory_budget_test.cc
  pool/private_pool_test.cc pool/observer_test.cc pool/pinning_test.cc pool/sharing_test.cc pool/green_context_test.cc pool/page_capabilities_test.cc pool/streams_test.cc
  libraries/convolutions_test.cc libraries/cudnn_abi_test.cc libraries/handles_test.cc pool/options_test.cc
  pool/deployment_test.cc pool/exceptions_test.cc bindings/c_convolutions_test.cc pool/host_overflow_test.cc pool/suspend_test.cc
  scenarios/memory_test.cc scenarios/streams_test.cc
  emulator/driver_test.cc emulator/race_detector_test.cc
  bindings/c_api_test.cc bindings/per_thread.c)
target_link_libraries(millpond_tests PRIVATE millpond_testbed millpond_heap GTest::gmock_main)
# The tests' own code need not be fast, and compiles in half the time.
target_compile_options(millpond_tests PRIVATE -O0 -Wno-sign-compare)
add_test(NAME library COMMAND millpond_tests --gtest_brief=1)

add_executable(millpond_trace_tests bench/trace_test.cc bench/generated_test.cc)
target_link_libraries(millpond_trace_tests PRIVATE millpond_loads GTest::gmock_main)
target_compile_options(millpond_trace_tests PRIVATE -O0 -Wno-sign-compare)
add_test(NAME traces COMMAND millpond_trace_tests --gtest_brief=1)

# For the GPU check and clang-tidy. Other tests build the examples against the installed package.
include(${PROJECT_SOURCE_DIR}/docs/examples/train_cnn.cmake)

# It links the emulated libraries only for their names, so it runs on a GPU too.
add_executable(millpond_unmodified
  unmodified/calls_test.cc unmodified/frameworks_test.cc unmodified/libraries_test.cc unmodified/registration_test.cc)
target_link_libraries(millpond_unmodified PRIVATE millpond_settings GTest::gtest_main
                      millpond_emulated_driver millpond_emulated_runtime ${CMAKE_DL_LIBS})
target_compile_options(millpond_unmodified PRIVATE -O0 -Wno-sign-compare)
set_target_properties(millpond_unmodified PROPERTIES SKIP_BUILD_RPATH ON)

# Prints the library's error messages, for the doctor's tests.
add_executable(millpond_provoke_error bindings/provoke_error.cc)
target_link_libraries(millpond_provoke_error PRIVATE millpond millpond_settings)
target_compile_options(millpond_provoke_error PRIVATE -O0)

add_library(millpond_nvtx_recorder MODULE bindings/nvtx_recorder.c)
target_link_libraries(millpond_nvtx_recorder PRIVATE millpond_settings)
