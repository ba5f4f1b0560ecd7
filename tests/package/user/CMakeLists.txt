# A user's project: against the installed package or, given RETAPE_URL, through FetchContent.
cmake_minimum_required(VERSION 3.25)
project(user LANGUAGES CXX)

if(RETAPE_URL)
  include(FetchContent)
  FetchContent_Declare(retape GIT_REPOSITORY ${RETAPE_URL} GIT_TAG ${RETAPE_COMMIT})
  FetchContent_MakeAvailable(retape)
else()
  find_package(retape 0.1 REQUIRED)
endif()

add_executable(user main.cpp)
target_link_libraries(user PRIVATE retape::retape)
