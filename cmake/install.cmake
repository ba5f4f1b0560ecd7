# The library, its public headers, its CMake package and, for CPack, an archive of these and the programs.

option(RETAPE_INSTALL "Add retape's install rules" ${PROJECT_IS_TOP_LEVEL})
if(NOT RETAPE_INSTALL)
  return()
endif()
include(GNUInstallDirs)
include(CMakePackageConfigHelpers)

# Programs find the library wherever the install is moved. Dependencies are found where the build found them.
file(RELATIVE_PATH library_from_programs ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
list(APPEND CMAKE_INSTALL_RPATH "$ORIGIN/${library_from_programs}")
set(CMAKE_INSTALL_RPATH_USE_LINK_PATH ON)
set_target_properties(retape PROPERTIES INSTALL_RPATH "${CUDAToolkit_LIBRARY_DIR}" INSTALL_RPATH_USE_LINK_PATH ON)
install(TARGETS retape EXPORT retape INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})

# A header is public if retape.hpp reaches it.
set(pending retape.hpp)
set(public_headers)
while(pending)
  list(POP_FRONT pending header)
  if(NOT header IN_LIST public_headers)
    list(APPEND public_headers ${header})
    cmake_path(GET header PARENT_PATH folder)
    install(FILES ${header} DESTINATION ${CMAKE_INSTALL_INCLUDEDIR}/retape/${folder})
    file(STRINGS ${header} includes REGEX "^#include <retape/")
    list(TRANSFORM includes REPLACE "^#include <retape/([^>]*)>.*" "\\1")
    list(APPEND pending ${includes})
  endif()
endwhile()
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${public_headers})

set(package_folder ${CMAKE_INSTALL_LIBDIR}/cmake/retape)
install(EXPORT retape NAMESPACE retape:: FILE retape-targets.cmake DESTINATION ${package_folder})
configure_file(cmake/retape-config.cmake.in package/retape-config.cmake @ONLY)
write_basic_package_version_file(package/retape-config-version.cmake COMPATIBILITY SameMinorVersion)
install(DIRECTORY ${PROJECT_BINARY_DIR}/package/ DESTINATION ${package_folder})
install(FILES LICENSE DESTINATION ${CMAKE_INSTALL_DOCDIR})
install(DIRECTORY compare/peers DESTINATION ${CMAKE_INSTALL_DATADIR}/retape USE_SOURCE_PERMISSIONS FILES_MATCHING
        PATTERN "*.py" PATTERN __pycache__ EXCLUDE)

if(PROJECT_IS_TOP_LEVEL)
  set(CPACK_GENERATOR TGZ)
  set(CPACK_PACKAGE_FILE_NAME retape-${PROJECT_VERSION}-${RETAPE_GPU_BACKEND}-${CMAKE_SYSTEM_PROCESSOR})
  string(REPLACE -none- -cpu- CPACK_PACKAGE_FILE_NAME ${CPACK_PACKAGE_FILE_NAME})
  set(CPACK_RESOURCE_FILE_LICENSE ${PROJECT_SOURCE_DIR}/LICENSE)
  set(CPACK_STRIP_FILES ON)
  include(CPack)
endif()
