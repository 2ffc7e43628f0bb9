cmake_minimum_required(VERSION 3.22)
project(symmem VERSION 0.2.0 LANGUAGES CXX
        DESCRIPTION "Symmetric memory for CPUs and GPUs")

option(SYMMEM_BUILD_CLI "Build the symmem command" ${PROJECT_IS_TOP_LEVEL})
option(SYMMEM_BUILD_TESTS "Build the tests" ${PROJECT_IS_TOP_LEVEL})
option(SYMMEM_BUILD_EXAMPLES "Build the examples" ${PROJECT_IS_TOP_LEVEL})
option(SYMMEM_BUILD_PYTHON "Build the Python package, for which Python needs nanobind and apache-tvm-ffi" OFF)
option(SYMMEM_INSTALL "Generate the install rules" ${PROJECT_IS_TOP_LEVEL})
option(SYMMEM_WARNINGS_AS_ERRORS "Treat compiler warnings as errors" OFF)

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

include(cmake/Targets.cmake)
include(cmake/Cuda.cmake)

# A unity build compiles each target as one file, four times as fast. So names in anonymous
# namespaces must differ within a target.
if(NOT DEFINED CMAKE_UNITY_BUILD)
  set(CMAKE_UNITY_BUILD ON)
endif()
set(CMAKE_UNITY_BUILD_BATCH_SIZE 0)
# Joining the files must not raise warnings that none of them deserves alone.
set(unity_warnings -Wno-shadow)
if(CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  list(APPEND unity_warnings -Wshadow=local -Wno-subobject-linkage)
endif()
add_compile_options("$<$<BOOL:$<TARGET_PROPERTY:UNITY_BUILD>>:${unity_warnings}>")

# What a family of operations adds to `symmem check` and `symmem bench`, and not to the library.
file(GLOB SYMMEM_SELFTEST_SOURCES CONFIGURE_DEPENDS src/operations/*/selftest*.cpp
                                                    src/operations/*/reference.cpp)
file(GLOB SYMMEM_BENCHMARK_SOURCES CONFIGURE_DEPENDS src/operations/*/benchmark.cpp)

add_subdirectory(src)
if(SYMMEM_BUILD_CLI OR SYMMEM_BUILD_TESTS)
  add_subdirectory(selftest)
endif()
if(SYMMEM_BUILD_CLI)
  add_subdirectory(cli)
endif()
if(SYMMEM_BUILD_EXAMPLES)
  add_subdirectory(examples)
endif()
if(SYMMEM_BUILD_PYTHON)
  add_subdirectory(python)
endif()
if(SYMMEM_INSTALL)
  include(cmake/Install.cmake)
endif()
if(SYMMEM_BUILD_TESTS)
  enable_testing()
  include(cmake/Tests.cmake)
  add_subdirectory(tests)
endif()
