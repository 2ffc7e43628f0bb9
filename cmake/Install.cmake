# Installs the library, its headers and the command, and the files for CMake and pkg-config.

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

install(TARGETS symmem EXPORT symmem-targets INCLUDES DESTINATION ${CMAKE_INSTALL_INCLUDEDIR})
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/symmem TYPE INCLUDE)
install(FILES ${PROJECT_SOURCE_DIR}/LICENSE TYPE DOC)
if(SYMMEM_BUILD_CLI)
  file(RELATIVE_PATH library_from_command ${CMAKE_INSTALL_FULL_BINDIR} ${CMAKE_INSTALL_FULL_LIBDIR})
  set_property(TARGET symmem_cli APPEND PROPERTY INSTALL_RPATH $ORIGIN/${library_from_command})
  install(TARGETS symmem_cli)
endif()

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/symmem)
install(EXPORT symmem-targets NAMESPACE symmem:: DESTINATION ${package_dir})
# A later release never breaks the source of a program that was written for an earlier one.
write_basic_package_version_file(${PROJECT_BINARY_DIR}/symmem-config-version.cmake
                                 COMPATIBILITY AnyNewerVersion)
install(FILES ${CMAKE_CURRENT_LIST_DIR}/symmem-config.cmake
              ${PROJECT_BINARY_DIR}/symmem-config-version.cmake
        DESTINATION ${package_dir})

file(RELATIVE_PATH headers_from_pc_file ${CMAKE_INSTALL_FULL_LIBDIR}/pkgconfig
     ${CMAKE_INSTALL_FULL_INCLUDEDIR})
configure_file(${CMAKE_CURRENT_LIST_DIR}/symmem.pc.in symmem.pc @ONLY)
install(FILES ${PROJECT_BINARY_DIR}/symmem.pc DESTINATION ${CMAKE_INSTALL_LIBDIR}/pkgconfig)
