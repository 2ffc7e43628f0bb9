# What bench/compare runs beside the command. It builds the MPI program itself, once for each MPI.
add_executable(bench_memcpy memcpy.cpp)
target_link_libraries(bench_memcpy PRIVATE symmem_cli_workloads)
target_compile_options(bench_memcpy PRIVATE -O3)
# It and bench_fused_norm call NCCL and the driver themselves, through copies of our loaders.
add_executable(bench_nccl nccl_all_reduce.cpp ${PROJECT_SOURCE_DIR}/src/backend/nccl/nccl_api.cpp)
target_link_libraries(bench_nccl PRIVATE symmem_cli_workloads symmem_runtime)
# Only graph replays are timed.
target_compile_options(bench_nccl PRIVATE -O0)

add_executable(bench_rendezvous rendezvous.cpp)
target_link_libraries(bench_rendezvous PRIVATE symmem_cli_ranks)

add_executable(bench_setup_cost setup_cost.cpp)
target_link_libraries(bench_setup_cost PRIVATE symmem_cli_ranks)
add_executable(bench_faults faults.cpp)
target_link_libraries(bench_faults PRIVATE symmem::symmem)
# They time only the library's code.
target_compile_options(bench_setup_cost PRIVATE -O0)
target_compile_options(bench_faults PRIVATE -O0)

if(SYMMEM_NVCC)
  set(fatbin ${CMAKE_CURRENT_BINARY_DIR}/plain_norm.fatbin)
  symmem_compile_cuda(${fatbin} ${CMAKE_CURRENT_SOURCE_DIR}/fused_norm.cu
                      -fatbin ${SYMMEM_NVCC_ARCHITECTURE_FLAGS})
  add_executable(bench_fused_norm fused_norm.cpp)
  set_source_files_properties(fused_norm.cpp PROPERTIES OBJECT_DEPENDS ${fatbin}
                              COMPILE_DEFINITIONS PLAIN_NORM_FATBIN="${fatbin}")
  target_link_libraries(bench_fused_norm PRIVATE symmem_cli_ranks symmem_runtime)
  # Only graph replays are timed.
  target_compile_options(bench_fused_norm PRIVATE -O1)
endif()
