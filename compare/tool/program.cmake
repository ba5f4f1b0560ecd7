include(${PROJECT_SOURCE_DIR}/examples/common/program.cmake)
retape_program(retape-compare)
target_compile_options(retape-compare PRIVATE -O0)
