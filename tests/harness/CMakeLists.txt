symmem_add_layer(symmem_test_processes
  SOURCES processes.cpp raises.cpp ranks.cpp shared_store.cpp system.cpp
  USES GTest::gtest symmem_bootstrap)
target_include_directories(symmem_test_processes PUBLIC ${PROJECT_SOURCE_DIR}/tests)
target_compile_options(symmem_test_processes PRIVATE ${SYMMEM_TEST_OPTIMIZATION})
target_compile_definitions(symmem_test_processes PRIVATE
                           SYMMEM_IS_EMULATED=$<BOOL:${CMAKE_CROSSCOMPILING}>)

symmem_add_test(symmem_harness_tests SOURCES processes_test.cpp USES symmem_test_processes)
