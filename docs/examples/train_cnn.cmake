# The runtime calls CUDA, cuBLAS and cuDNN itself, so it is built only where they are installed.
find_package(CUDAToolkit QUIET)
find_path(CUDNN_INCLUDE_DIR cudnn.h HINTS ${CUDAToolkit_INCLUDE_DIRS})
find_library(CUDNN_LIBRARY cudnn HINTS ${CUDAToolkit_LIBRARY_DIR})
if(TARGET CUDA::cublas AND CUDNN_INCLUDE_DIR AND CUDNN_LIBRARY)
  add_executable(train_cnn ${CMAKE_CURRENT_LIST_DIR}/train_cnn.cc)
  target_include_directories(train_cnn SYSTEM PRIVATE ${CUDNN_INCLUDE_DIR})
  target_link_libraries(train_cnn PRIVATE millpond::millpond CUDA::cudart CUDA::cublas
                        ${CUDNN_LIBRARY})
else()
  message(STATUS "Skipping train_cnn, which needs the CUDA toolkit and cuDNN")
endif()
