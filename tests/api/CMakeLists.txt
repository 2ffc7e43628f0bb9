symmem_add_layer(symmem_test_fixture SOURCES fixture.cpp letters.cpp random_calls.cpp
                 USES symmem_selftest symmem_core symmem_test_processes)
target_compile_options(symmem_test_fixture PRIVATE ${SYMMEM_TEST_OPTIMIZATION})

symmem_add_test(symmem_api_tests
  SOURCES aftermath_test.cpp all_reduce_test.cpp allocator_test.cpp bad_input_test.cpp
          conformance_test.cpp cpu_threads_test.cpp device_test.cpp diagnosis_test.cpp
          experts_test.cpp failure_test.cpp
          float_mode_test.cpp fork_test.cpp free_list_test.cpp process_test.cpp
          graph_test.cpp group_test.cpp hosts_test.cpp lifetime_test.cpp limits_test.cpp
          packets_test.cpp placement_test.cpp pool_test.cpp
          registration_test.cpp shrink_test.cpp stress_test.cpp suspend_test.cpp
          tuning_test.cpp types_test.cpp
          request_test.cpp request_ending_test.cpp request_gpu_test.cpp request_host_test.cpp
          expert_faults_test.cpp window_test.cpp
  USES symmem_test_fixture)
target_compile_definitions(symmem_api_tests PRIVATE
                           SYMMEM_TUNING_V1="${CMAKE_CURRENT_SOURCE_DIR}/tuning-v1.txt")

if(SYMMEM_NVTX_INCLUDE_DIR)
  add_library(symmem_test_profiler MODULE profiler.cpp)
  target_include_directories(symmem_test_profiler SYSTEM PRIVATE ${SYMMEM_NVTX_INCLUDE_DIR})
  add_dependencies(symmem_api_tests symmem_test_profiler)
  target_compile_definitions(symmem_api_tests PRIVATE
                             SYMMEM_TEST_PROFILER="$<TARGET_FILE:symmem_test_profiler>")
endif()

if(SYMMEM_NVCC)
  set(user_kernel ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/user_kernel.fatbin)
  symmem_compile_cuda(${user_kernel} ${CMAKE_CURRENT_SOURCE_DIR}/user_kernel.cu
                      -fatbin ${SYMMEM_NVCC_ARCHITECTURE_FLAGS})
  target_sources(symmem_api_tests PRIVATE ${user_kernel})

  add_test(NAME MulticastKernels.HaveMultimemInstructionsBetweenAliasFences
    COMMAND ${CMAKE_COMMAND} -DNVCC=${SYMMEM_NVCC} -DSOURCE_DIR=${PROJECT_SOURCE_DIR}
            -DPTX=${CMAKE_CURRENT_BINARY_DIR}/kernels.ptx
            -P ${CMAKE_CURRENT_SOURCE_DIR}/check_multicast_ptx.cmake)
endif()
