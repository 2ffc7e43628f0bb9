# Installs the library, its headers and the command, and the package behind find_package(symmem).

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

set(package_dir ${CMAKE_INSTALL_LIBDIR}/cmake/symmem)

target_compile_features(symmem INTERFACE cxx_std_20)
install(TARGETS symmem EXPORT symmem-targets)
install(DIRECTORY ${PROJECT_SOURCE_DIR}/include/symmem TYPE INCLUDE)
install(FILES ${PROJECT_SOURCE_DIR}/LICENSE TYPE DOC)

if(SYMMEM_BUILD_CLI)
  install(TARGETS symmem_cli)
endif()

install(EXPORT symmem-targets NAMESPACE symmem:: DESTINATION ${package_dir})
# A later release never breaks a program that was written for an earlier one.
write_basic_package_version_file(${PROJECT_BINARY_DIR}/symmem-config-version.cmake
                                 COMPATIBILITY AnyNewerVersion)
install(FILES ${CMAKE_CURRENT_LIST_DIR}/symmem-config.cmake
              ${PROJECT_BINARY_DIR}/symmem-config-version.cmake
        DESTINATION ${package_dir})
