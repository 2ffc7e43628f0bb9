find_package(GTest REQUIRED)
include(GoogleTest)

# Tests spend their time in the library; optimising them more would only slow the build.
set(SYMMEM_TEST_OPTIMIZATION $<IF:$<CONFIG:Debug>,-O0,-O1>)

# A GoogleTest program, with each of its cases registered with CTest.
function(symmem_add_test name)
  cmake_parse_arguments(ARG "" "" "SOURCES;USES" ${ARGN})
  add_executable(${name} ${ARG_SOURCES})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR}/tests)
  target_link_libraries(${name} PRIVATE ${ARG_USES} GTest::gmock GTest::gtest_main)
  target_compile_options(${name} PRIVATE ${SYMMEM_TEST_OPTIMIZATION})
  gtest_discover_tests(${name} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
                       PROPERTIES TIMEOUT 300)
endfunction()
