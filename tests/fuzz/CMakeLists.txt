add_library(symmem_fuzz_target OBJECT target.cpp)
target_link_libraries(symmem_fuzz_target PUBLIC symmem_exec)
target_include_directories(symmem_fuzz_target PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_compile_options(symmem_fuzz_target PUBLIC -O0)

add_executable(symmem_fuzz driver.cpp)
target_link_libraries(symmem_fuzz PRIVATE symmem_fuzz_target)
add_test(NAME Fuzz.ParsersSurviveMutatedInput COMMAND symmem_fuzz)
set_tests_properties(Fuzz.ParsersSurviveMutatedInput PROPERTIES TIMEOUT 300)

# See scripts/fuzz.sh.
if(CMAKE_CXX_FLAGS MATCHES "fuzzer-no-link")
  add_executable(symmem_libfuzzer)
  target_link_libraries(symmem_libfuzzer PRIVATE symmem_fuzz_target)
  target_link_options(symmem_libfuzzer PRIVATE -fsanitize=fuzzer)
endif()
