# Builds for aarch64 with Debian's cross compiler, and runs the results under qemu-user.

set(CMAKE_SYSTEM_NAME Linux)
set(CMAKE_SYSTEM_PROCESSOR aarch64)

find_program(CMAKE_C_COMPILER aarch64-linux-gnu-gcc REQUIRED)
find_program(CMAKE_CXX_COMPILER aarch64-linux-gnu-g++ REQUIRED)

# The compiler is in /usr/bin, or in a copy of that tree if it was unpacked without root.
get_filename_component(cross_root "${CMAKE_CXX_COMPILER}/../../.." ABSOLUTE)
if(NOT cross_root STREQUAL "/")
  set(CMAKE_SYSROOT "${cross_root}")
endif()

set(CMAKE_FIND_ROOT_PATH "${cross_root}/usr/aarch64-linux-gnu")
set(CMAKE_FIND_ROOT_PATH_MODE_PROGRAM NEVER)
set(CMAKE_FIND_ROOT_PATH_MODE_LIBRARY ONLY)
set(CMAKE_FIND_ROOT_PATH_MODE_INCLUDE ONLY)

set(CMAKE_CROSSCOMPILING_EMULATOR qemu-aarch64 -L "${CMAKE_FIND_ROOT_PATH}")
