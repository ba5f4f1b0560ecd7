# nvcc and its flags, for the CUDA backend and for HIP's NVIDIA platform.

option(RETAPE_KERNEL_REPORT "Print every kernel's registers and spills" OFF)

if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES AND NOT DEFINED ENV{CUDAARCHS})
  # The cards present, or else Ampere, whose PTX also runs on later ones. CMake's "native" fails without a card.
  execute_process(COMMAND nvidia-smi --query-gpu=compute_cap --format=csv,noheader OUTPUT_VARIABLE cards ERROR_QUIET)
  string(REGEX MATCHALL "([89]|[1-9][0-9])\\.[0-9]\n" cards "${cards}")
  list(TRANSFORM cards REPLACE "([0-9]+)\\.([0-9])\n" "\\1\\2-real")
  list(REMOVE_DUPLICATES cards)
  if(NOT cards)
    set(cards 80)
  endif()
  set(CMAKE_CUDA_ARCHITECTURES ${cards} CACHE STRING "The NVIDIA architectures to build for, 80 or later")
endif()
enable_language(CUDA)
find_package(CUDAToolkit 12.5 REQUIRED)

function(retape_use_nvcc target)
  # CMake 3.25 drops CUDA_STANDARD 20, hence the flag.
  set(flags -std=c++20 --expt-relaxed-constexpr -Xfatbin=-compress-all "-DRETAPE_HOST_DEVICE=__host__ __device__")
  if(RETAPE_KERNEL_REPORT)
    list(APPEND flags -Xptxas=-v)
  endif()
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:CUDA>:${flags}>")
  set_target_properties(${target} PROPERTIES CUDA_RUNTIME_LIBRARY Static CUDA_ARCHITECTURES "${CMAKE_CUDA_ARCHITECTURES}")
  target_link_libraries(${target} PRIVATE CUDA::cudart_static)
endfunction()
