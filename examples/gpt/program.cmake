retape_program(retape-gpt)

# The default text is retape's own source, built into the program so that it works wherever it is installed.
file(GLOB_RECURSE own_sources CONFIGURE_DEPENDS core/*pp autograd/*pp ops/*pp io/*pp nn/*pp debug/*pp parallel/*pp backends/*pp backends/*.cu)
set(own_text ${PROJECT_BINARY_DIR}/own_sources.txt)
add_custom_command(OUTPUT ${own_text} COMMAND ${CMAKE_COMMAND} -E cat ${own_sources} > ${own_text}
                   DEPENDS ${own_sources} VERBATIM)
set_source_files_properties(${CMAKE_CURRENT_LIST_DIR}/own_sources.cpp PROPERTIES OBJECT_DEPENDS ${own_text}
                            COMPILE_DEFINITIONS "RETAPE_OWN_SOURCES=\"${own_text}\"")
# GCC 12 takes a constant default argument in a member's initializer for a dangling temporary.
if(CMAKE_CXX_COMPILER_ID STREQUAL GNU AND CMAKE_CXX_COMPILER_VERSION MATCHES "^12")
  target_compile_options(retape-gpt PRIVATE -Wno-dangling-pointer)
endif()
