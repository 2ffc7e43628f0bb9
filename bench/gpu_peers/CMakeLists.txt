# symmem beside the serving engines' kernels, whose sources `scripts/setup.sh bench` fetches. They
# take minutes to compile, so nothing here is in the default build.
set(wheels ${PROJECT_SOURCE_DIR}/.tools/gpu-peers)
set(flashinfer ${wheels}/flashinfer/data)
set(sglang ${wheels}/sglang/kernels/jit)

# Each with the flags that its own project compiles it with.
set(sglang_flags -DSGL_CUDA_ARCH=900 -I${sglang}/include -I${sglang}/csrc -I${wheels}/tvm_ffi/include)
set(vllm_flags -use_fast_math -I${flashinfer}/include)
set(flashinfer_norm_flags ${vllm_flags} -DFLASHINFER_ENABLE_BF16 -I${flashinfer}/spdlog/include)
set(flashinfer_experts_flags ${flashinfer_norm_flags} -DENABLE_BF16 -I${flashinfer}/cutlass/include
    -I${flashinfer}/csrc/nv_internal -I${flashinfer}/csrc/nv_internal/include)

set(objects "")
foreach(peer sglang vllm flashinfer_norm flashinfer_experts)
  set(source ${CMAKE_CURRENT_SOURCE_DIR}/${peer}.cu)
  set(object ${CMAKE_CURRENT_BINARY_DIR}/${peer}.o)
  add_custom_command(
    OUTPUT ${object}
    COMMAND ${SYMMEM_NVCC} -std=c++20 -O3 -DNDEBUG -arch=sm_90 --expt-relaxed-constexpr -w
            -Xcompiler=-fPIC,-O0 ${${peer}_flags} -MD -MF ${object}.d -c -o ${object} ${source}
    DEPENDS ${source}
    DEPFILE ${object}.d
    COMMENT "Compiling the peer ${peer} with nvcc"
    VERBATIM)
  list(APPEND objects ${object})
endforeach()

# nvcc links it, with a CUDA runtime of its own.
set(library ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/libgpu_peers.so)
add_custom_command(
  OUTPUT ${library}
  COMMAND ${SYMMEM_NVCC} -arch=sm_90 -shared -Xlinker=-Bsymbolic,-soname,libgpu_peers.so
          -o ${library} ${objects}
  DEPENDS ${objects}
  VERBATIM)
add_custom_target(gpu_peers DEPENDS ${library})

# Apart from the peers, since it changes with symmem's headers.
set(example ${CMAKE_LIBRARY_OUTPUT_DIRECTORY}/libgpu_example.so)
symmem_compile_cuda(${example} ${CMAKE_CURRENT_SOURCE_DIR}/example.cu -arch=sm_90 -shared
                    -Xcompiler=-fPIC -Xlinker=-Bsymbolic,-soname,libgpu_example.so)
add_custom_target(gpu_example DEPENDS ${example})

add_executable(bench_gpu_peers EXCLUDE_FROM_ALL main.cpp race.cpp round_trip.cpp)
add_dependencies(bench_gpu_peers gpu_peers gpu_example)
target_link_libraries(bench_gpu_peers
  PRIVATE ${library} ${example} symmem_cli_workloads symmem_runtime nlohmann_json::nlohmann_json)
# Only graph replays are timed.
target_compile_options(bench_gpu_peers PRIVATE -O0)
if(EXISTS ${wheels}/requirements.txt)
  add_dependencies(bench_programs bench_gpu_peers)
endif()
