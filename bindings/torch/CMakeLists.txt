# The layer depends on libtorch's version, so each program that links millpond::libtorch compiles
# it. One translation unit parses libtorch's headers once.
file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cc)
list(TRANSFORM sources REPLACE ".+" "#include \"torch/\\0\"\n" OUTPUT_VARIABLE directives)
list(JOIN directives "" directives)
file(CONFIGURE OUTPUT libtorch_layer.cc CONTENT "${directives}")
file(GLOB files RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} *.cc *.h)
foreach(file IN LISTS files)
  configure_file(${file} torch/${file} COPYONLY)
endforeach()

set(source_directory ${CMAKE_INSTALL_DATADIR}/millpond)
add_library(millpond_libtorch INTERFACE)
add_library(millpond::libtorch ALIAS millpond_libtorch)
set_target_properties(millpond_libtorch PROPERTIES EXPORT_NAME libtorch)
target_sources(millpond_libtorch INTERFACE
  $<BUILD_INTERFACE:${CMAKE_CURRENT_BINARY_DIR}/libtorch_layer.cc>
  $<INSTALL_INTERFACE:${source_directory}/libtorch_layer.cc>)
target_compile_features(millpond_libtorch INTERFACE cxx_std_20)
target_link_libraries(millpond_libtorch INTERFACE millpond ${CMAKE_DL_LIBS})

install(TARGETS millpond_libtorch EXPORT millpond)
install(FILES ${CMAKE_CURRENT_BINARY_DIR}/libtorch_layer.cc DESTINATION ${source_directory})
install(FILES ${files} DESTINATION ${source_directory}/torch)
