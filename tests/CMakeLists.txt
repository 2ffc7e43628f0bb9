# GoogleTest's headers cost more than most test files: read them once for each program.
set(CMAKE_UNITY_BUILD ON)

add_subdirectory(harness)
add_subdirectory(support)
add_subdirectory(simd)
add_subdirectory(bootstrap)
add_subdirectory(api)
add_subdirectory(simulator)
add_subdirectory(endurance)
add_subdirectory(fuzz)
if(SYMMEM_NVCC)
  add_subdirectory(fakes)
endif()
add_subdirectory(vendor)

# These start other programs, which an emulator cannot do.
if(SYMMEM_BUILD_CLI AND NOT CMAKE_CROSSCOMPILING)
  add_subdirectory(cli)
  add_subdirectory(surface)
endif()
if(SYMMEM_INSTALL AND NOT CMAKE_CROSSCOMPILING)
  add_subdirectory(install)
endif()
