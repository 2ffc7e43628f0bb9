find_package(Python3 3.10 REQUIRED COMPONENTS Interpreter)

add_library(symmem_faulty MODULE faulty_all_reduce.cpp)
target_link_libraries(symmem_faulty PRIVATE symmem ${CMAKE_DL_LIBS})
set(faulty ${CMAKE_CURRENT_BINARY_DIR}/faulty_symmem)
file(GENERATE OUTPUT ${faulty} CONTENT "#!/bin/sh
LD_PRELOAD=$<TARGET_FILE_NAME:symmem_faulty> LD_LIBRARY_PATH='$<TARGET_FILE_DIR:symmem_faulty>' \\
  exec '$<TARGET_FILE:symmem_cli>' \"$@\"
" FILE_PERMISSIONS OWNER_READ OWNER_WRITE OWNER_EXECUTE)

set(environment
  PYTHONDONTWRITEBYTECODE=1
  TEST_COMMAND=$<TARGET_FILE:symmem_cli>
  TEST_FAULTY_COMMAND=${faulty})
if(TARGET symmem_fake_cuda)
  list(APPEND environment TEST_FAKE_DRIVER_FOLDER=$<TARGET_FILE_DIR:symmem_fake_cuda>
                          TEST_FAKE_NCCL_FOLDER=$<TARGET_FILE_DIR:symmem_fake_nccl>
                          TEST_FAKE_NVSHMEM_FOLDER=$<TARGET_FILE_DIR:symmem_fake_nvshmem>)
endif()
foreach(topic bench check compare docs gpu gpu_smoke hosts report run tune usage)
  add_test(NAME Command.${topic} COMMAND Python3::Interpreter -m unittest --verbose test_${topic}
           WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
  set_tests_properties(Command.${topic} PROPERTIES ENVIRONMENT "${environment}" TIMEOUT 300)
endforeach()
# Where Python skips every case of a topic, CTest should say so too.
set_tests_properties(Command.gpu Command.gpu_smoke PROPERTIES SKIP_REGULAR_EXPRESSION "OK \\(skipped")

symmem_add_test(symmem_cli_tests
  SOURCES crossovers_test.cpp ${PROJECT_SOURCE_DIR}/cli/tune/crossovers.cpp)
target_include_directories(symmem_cli_tests PRIVATE ${PROJECT_SOURCE_DIR})

# Here, since the command starts their ranks.
add_subdirectory(../docs ../docs)

# The first graphs that threads launch on a real GPU must not hold each other up.
add_test(NAME Command.TimesBarriersOnAGpu
         COMMAND ${PROJECT_SOURCE_DIR}/tests/docs/with_gpu.sh $<TARGET_FILE:symmem_cli> bench barrier
                 -n 2 --backend cuda)
set_tests_properties(Command.TimesBarriersOnAGpu PROPERTIES SKIP_RETURN_CODE 77 TIMEOUT 300)
