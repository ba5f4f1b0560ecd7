include(${CMAKE_CURRENT_LIST_DIR}/nvcc.cmake)

retape_use_nvcc(retape)
target_sources(retape PRIVATE ${RETAPE_GPU_PORTABLE_SOURCES} ${RETAPE_GPU_SM80_SOURCES})
target_compile_definitions(retape PRIVATE RETAPE_WITH_CUDA)
target_link_libraries(retape PRIVATE CUDA::cublasLt)

# Hopper's own instructions exist only in the architecture 90a.
if(RETAPE_GPU_SM90_SOURCES)
  add_library(retape_sm90 OBJECT ${RETAPE_GPU_SM90_SOURCES})
  retape_use_nvcc(retape_sm90)
  set_target_properties(retape_sm90 PROPERTIES CUDA_ARCHITECTURES 90a-real)
  target_include_directories(retape_sm90 PRIVATE ${PROJECT_BINARY_DIR}/include)
  target_compile_definitions(retape_sm90 PRIVATE RETAPE_WITH_CUDA)
  target_sources(retape PRIVATE $<TARGET_OBJECTS:retape_sm90>)
endif()
