# A project of its own, built against an installed retape. docs/custom-ops.md walks through it.
cmake_minimum_required(VERSION 3.25)
project(custom_op LANGUAGES CXX)
if(NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release)
endif()

find_package(retape REQUIRED)
add_executable(custom_op main.cpp)
target_link_libraries(custom_op PRIVATE retape::retape)
# Without this, g++ does not vectorise a loop that compares floats.
target_compile_options(custom_op PRIVATE -fno-trapping-math)

if(RETAPE_GPU_BACKEND STREQUAL cuda)
  if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
    set(CMAKE_CUDA_ARCHITECTURES 80)
  endif()
  enable_language(CUDA)
  # The kernels take plain pointers, so nvcc never sees retape's headers.
  add_library(gpu_kernels STATIC kernels.cu)
  target_link_libraries(custom_op PRIVATE gpu_kernels)
  target_compile_definitions(custom_op PRIVATE WITH_CUDA)
endif()
