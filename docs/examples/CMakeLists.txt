cmake_minimum_required(VERSION 3.25)
project(millpond_examples LANGUAGES C CXX)
set(CMAKE_CXX_STANDARD 20)

if(MILLPOND_SOURCE_DIR)
  add_subdirectory(${MILLPOND_SOURCE_DIR} millpond)
else()
  find_package(millpond 0.3 REQUIRED)
endif()

add_executable(first_pool first_pool.cc)
target_link_libraries(first_pool PRIVATE millpond::millpond)

add_executable(first_pool_c first_pool.c)
target_link_libraries(first_pool_c PRIVATE millpond::millpond)

include(train_cnn.cmake)
