add_executable(retape-first ${CMAKE_CURRENT_LIST_DIR}/main.cpp)
target_link_libraries(retape-first PRIVATE retape)
