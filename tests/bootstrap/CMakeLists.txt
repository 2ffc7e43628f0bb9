add_executable(symmem_launched_rank launched_rank.cpp)
target_link_libraries(symmem_launched_rank PRIVATE symmem_bootstrap)

symmem_add_test(symmem_bootstrap_tests
  SOURCES deadline_test.cpp fate_test.cpp forming_test.cpp launcher_test.cpp loss_test.cpp
          nesting_test.cpp socket_test.cpp step_test.cpp teams.cpp
  USES symmem_bootstrap symmem_test_processes)
add_dependencies(symmem_bootstrap_tests symmem_launched_rank)
target_compile_definitions(symmem_bootstrap_tests PRIVATE
  SYMMEM_LAUNCHED_RANK="$<TARGET_FILE:symmem_launched_rank>")
