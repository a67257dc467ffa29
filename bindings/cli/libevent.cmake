# libevent serves `millpond metrics --listen`. It is linked statically where possible, so that the
# command needs no further library at run time.
add_library(millpond_libevent INTERFACE)
find_path(MILLPOND_LIBEVENT_INCLUDE_DIR event2/http.h)
find_library(MILLPOND_LIBEVENT_LIBRARY NAMES libevent.a event)
if(MILLPOND_USE_SYSTEM_LIBRARIES AND MILLPOND_LIBEVENT_INCLUDE_DIR AND MILLPOND_LIBEVENT_LIBRARY)
  target_include_directories(millpond_libevent SYSTEM INTERFACE ${MILLPOND_LIBEVENT_INCLUDE_DIR})
  target_link_libraries(millpond_libevent INTERFACE ${MILLPOND_LIBEVENT_LIBRARY})
  return()
endif()

message(STATUS "Fetching libevent")
FetchContent_Declare(libevent
  URL https://github.com/libevent/libevent/releases/download/release-2.1.12-stable/libevent-2.1.12-stable.tar.gz
  URL_HASH SHA256=92e6de1be9ec176428fd2367677e61ceffc2ee1cb119035037a27d346b0403bb
  DOWNLOAD_EXTRACT_TIMESTAMP OFF
  SOURCE_SUBDIR none)  # It is added below, so that it is not installed.
FetchContent_MakeAvailable(libevent)
millpond_install_license(libevent ${libevent_SOURCE_DIR}/LICENSE)
block()
  set(CMAKE_POLICY_VERSION_MINIMUM 3.5)
  set(CMAKE_UNITY_BUILD OFF)
  set(EVENT__LIBRARY_TYPE STATIC CACHE STRING "" FORCE)
  foreach(part OPENSSL THREAD_SUPPORT BENCHMARK TESTS REGRESS SAMPLES)
    set(EVENT__DISABLE_${part} ON)
  endforeach()
  add_subdirectory(${libevent_SOURCE_DIR} ${libevent_BINARY_DIR} EXCLUDE_FROM_ALL SYSTEM)
endblock()
target_link_libraries(millpond_libevent INTERFACE event_extra_static event_core_static)
