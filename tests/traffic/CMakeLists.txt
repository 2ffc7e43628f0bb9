find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter)

# As the simulator, it takes the place of GCC's ThreadSanitizer library.
if(NOT TARGET simulator OR NOT TARGET symmem_fake_cuda)
  return()
endif()

add_executable(traffic kernels.cpp links.cpp machine.cpp main.cpp node.cpp)
target_link_libraries(traffic PRIVATE symmem_cli_workloads symmem_fake_cuda symmem_exec)
target_compile_options(traffic PRIVATE -O2)
set_source_files_properties(kernels.cpp PROPERTIES
  COMPILE_OPTIONS "-fsanitize=thread;--param=tsan-instrument-func-entry-exit=0")

add_test(NAME Traffic COMMAND Python3::Interpreter -B ${CMAKE_CURRENT_SOURCE_DIR}/test_traffic.py)
set_tests_properties(Traffic PROPERTIES ENVIRONMENT TEST_TRAFFIC=$<TARGET_FILE:traffic> TIMEOUT 300)
