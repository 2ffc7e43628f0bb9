symmem_add_test(symmem_api_tests
  SOURCES aftermath_test.cpp all_reduce_test.cpp allocator_test.cpp bad_input_test.cpp
          conformance_test.cpp device_test.cpp experts_test.cpp failure_test.cpp fixture.cpp
          graph_test.cpp group_test.cpp lifetime_test.cpp pool_test.cpp registration_test.cpp
          stress_test.cpp window_test.cpp
  USES symmem_selftest symmem_test_processes)

if(SYMMEM_NVCC)
  set(user_kernel ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/user_kernel.fatbin)
  symmem_compile_cuda(${user_kernel} ${CMAKE_CURRENT_SOURCE_DIR}/user_kernel.cu
                      -fatbin ${SYMMEM_NVCC_ARCHITECTURE_FLAGS})
  target_sources(symmem_api_tests PRIVATE ${user_kernel})

  add_test(NAME MulticastKernels.HaveMultimemInstructionsBetweenAliasFences
    COMMAND ${CMAKE_COMMAND} -DNVCC=${SYMMEM_NVCC} -DSOURCE_DIR=${PROJECT_SOURCE_DIR}
            -DPTX=${CMAKE_CURRENT_BINARY_DIR}/moving.ptx
            -P ${CMAKE_CURRENT_SOURCE_DIR}/check_multicast_ptx.cmake)
endif()
