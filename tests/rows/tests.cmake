# A build without a GPU backend lacks the launch planner, which is plain host code.
if(RETAPE_GPU_BACKEND STREQUAL none)
  target_sources(test-rows PRIVATE ${PROJECT_SOURCE_DIR}/backends/gpu/rows/plan.cpp)
endif()
