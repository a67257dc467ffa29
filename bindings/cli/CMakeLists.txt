# The report's HTML template, with its style sheet and scripts inlined.
set(scripts report/web/elements.js report/web/chart.js report/web/map.js report/web/page.js)
set(script "")
foreach(file IN LISTS scripts)
  file(READ ${file} part)
  string(APPEND script "${part}\n")
endforeach()
file(READ report/web/page.css style)
file(READ report/web/page.html page)
string(CONFIGURE "${page}" page @ONLY)
file(CONFIGURE OUTPUT page.html.inc CONTENT [=[R"page(@page@)page"]=] @ONLY)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${scripts} report/web/page.css
             report/web/page.html)

add_library(millpond_report STATIC
  report/address_map.cc report/block_groups.cc report/page.cc report/page_file.cc
  report/group_labels.cc report/report_data.cc report/stacks.cc)
target_include_directories(millpond_report PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
target_link_libraries(millpond_report PUBLIC millpond_bench)

add_library(millpond_doctor STATIC
  doctor/log/candidate_causes.cc doctor/log/diagnosis.cc doctor/log/frameworks.cc
  doctor/log/json_unescaper.cc doctor/log/memory_usage.cc
  doctor/log/line_splitter.cc doctor/log/log_context.cc doctor/log/millpond_messages.cc
  doctor/log/numbers.cc doctor/log/out_of_memory.cc doctor/log/patterns.cc doctor/log/reader.cc
  doctor/log/scanner.cc doctor/machine/driver.cc doctor/machine/gpu.cc doctor/machine/host.cc
  doctor/machine/libraries.cc doctor/machine/library_finder.cc doctor/machine/library_probes.cc
  doctor/machine/subprocess.cc)
target_link_libraries(millpond_doctor PUBLIC millpond_testbed nlohmann_json::nlohmann_json)

add_executable(millpond_cli commands.cc conv_arguments.cc launch.cc main.cc results.cc
               run_arguments.cc doctor/command.cc doctor/input.cc doctor/output.cc report/command.cc
               control/command.cc control/metrics.cc control/metrics_server.cc control/process_list.cc
               fit/batch_search.cc fit/program_arguments.cc fit/program_fit.cc)
set_target_properties(millpond_cli PROPERTIES UNITY_BUILD_BATCH_SIZE 0)  # CLI11 compiles once.
include(libevent.cmake)
target_link_libraries(millpond_cli PRIVATE millpond_libevent)
target_link_libraries(millpond_cli PRIVATE millpond_bench millpond_doctor millpond_report CLI11::CLI11
                      nlohmann_json::nlohmann_json)
add_dependencies(millpond_cli millpond_relay)
set_target_properties(millpond_cli PROPERTIES OUTPUT_NAME millpond
                      INSTALL_RPATH $ORIGIN/../${CMAKE_INSTALL_LIBDIR})
install(TARGETS millpond_cli)
