add_subdirectory(harness)
add_subdirectory(support)
add_subdirectory(simd)
add_subdirectory(bootstrap)
add_subdirectory(fakes)
add_subdirectory(api)

# These start other programs, which an emulator cannot do.
if(SYMMEM_BUILD_CLI AND NOT CMAKE_CROSSCOMPILING)
  add_subdirectory(cli)
endif()
if(SYMMEM_INSTALL AND NOT CMAKE_CROSSCOMPILING)
  add_subdirectory(install)
endif()
