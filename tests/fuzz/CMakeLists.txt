# A project of its own, since libFuzzer needs clang and only core and io are wanted. tests/fuzz/run builds and runs it.
cmake_minimum_required(VERSION 3.25)
project(retape_fuzz LANGUAGES CXX)

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
cmake_path(SET root NORMALIZE ${PROJECT_SOURCE_DIR}/../..)
file(MAKE_DIRECTORY ${PROJECT_BINARY_DIR}/include/retape)
foreach(layer core io)
  file(CREATE_LINK ${root}/${layer} ${PROJECT_BINARY_DIR}/include/retape/${layer} SYMBOLIC)
endforeach()

set(sanitizers -fsanitize=fuzzer,address,undefined -fno-sanitize-recover=all)
add_compile_options(-O1 -gline-tables-only ${sanitizers})
add_link_options(${sanitizers})
# core's allocator looks for GCC's name for AddressSanitizer.
add_compile_definitions(__SANITIZE_ADDRESS__ _GLIBCXX_ASSERTIONS)

find_package(fmt REQUIRED)
find_package(nlohmann_json REQUIRED)
file(GLOB sources CONFIGURE_DEPENDS ${root}/core/*.cpp ${root}/io/*.cpp)
add_library(retape STATIC ${sources} host_memory.cpp)
target_include_directories(retape PUBLIC ${PROJECT_BINARY_DIR}/include)
# clang and GCC mangle one of fmt 9's templates differently, so the system's build of it would not link.
target_link_libraries(retape PRIVATE fmt::fmt-header-only nlohmann_json::nlohmann_json)
include(${root}/cmake/io.cmake)

add_executable(fuzz fuzz.cpp)
target_link_libraries(fuzz PRIVATE retape)
