# What bench/compare runs beside the command. It builds the MPI program itself, once for each MPI.
add_executable(bench_memcpy memcpy.cpp)
target_link_libraries(bench_memcpy PRIVATE symmem_cli_workloads)
target_compile_options(bench_memcpy PRIVATE -O3)
add_executable(bench_nccl nccl.cpp)
target_link_libraries(bench_nccl PRIVATE symmem_cli_workloads)
# Only graph replays are timed.
target_compile_options(bench_nccl PRIVATE -O0)

add_executable(bench_rendezvous rendezvous.cpp)
target_link_libraries(bench_rendezvous PRIVATE symmem_cli_ranks)

add_executable(bench_setup_cost setup_cost.cpp)
target_link_libraries(bench_setup_cost PRIVATE symmem_cli_ranks)
add_executable(bench_suspend suspend.cpp)
target_link_libraries(bench_suspend PRIVATE symmem_cli_ranks)
add_executable(bench_faults faults.cpp)
target_link_libraries(bench_faults PRIVATE symmem::symmem)
# They time only the library's code.
target_compile_options(bench_setup_cost PRIVATE -O0)
target_compile_options(bench_suspend PRIVATE -O0)
target_compile_options(bench_faults PRIVATE -O0)

# What `make bench` builds.
add_custom_target(bench_programs)
add_dependencies(bench_programs symmem_cli bench_memcpy bench_nccl)
if(SYMMEM_BUILD_PYTHON)
  add_dependencies(bench_programs _core _torch_ops)
endif()
if(SYMMEM_NVCC)
  add_subdirectory(gpu_peers)
endif()
add_executable(bench_host_time_across_hosts host_time_across_hosts.cpp)
target_link_libraries(bench_host_time_across_hosts PRIVATE symmem_cli_ranks)
target_compile_options(bench_host_time_across_hosts PRIVATE -O0)
