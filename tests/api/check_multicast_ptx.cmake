# Without an NVSwitch the multicast kernels cannot run, so this reads what nvcc makes of them.
# Takes NVCC, SOURCE_DIR and PTX, the file to write.

execute_process(
  COMMAND ${NVCC} -std=c++20 -O3 -ptx -arch=compute_90 -I${SOURCE_DIR}/include -I${SOURCE_DIR}/src
          -I${CMAKE_CURRENT_LIST_DIR} -DSYMMEM_FAMILY=multicast
          -DSYMMEM_FAMILY_HEADER=<multicast_kernels.hpp> -o ${PTX} ${SOURCE_DIR}/src/exec/cuda/kernels.cu
  COMMAND_ERROR_IS_FATAL ANY)
file(READ ${PTX} ptx)

# Each further argument is a regular expression that the kernel's body must match.
function(expect_in protocol)
  string(FIND "${ptx}" ".entry symmem_${protocol}(" start)
  if(start EQUAL -1)
    message(FATAL_ERROR "${PTX} has no kernel for ${protocol}")
  endif()
  math(EXPR start "${start} + 1")
  string(SUBSTRING "${ptx}" ${start} -1 body)
  string(FIND "${body}" ".entry " end)
  string(SUBSTRING "${body}" 0 ${end} body)
  foreach(instruction IN LISTS ARGN)
    if(NOT body MATCHES "${instruction}")
      message(SEND_ERROR "the kernel for ${protocol} lacks ${instruction}")
    endif()
  endforeach()
endfunction()

set(sum multimem.ld_reduce.relaxed.sys.global.add)
set(sums ${sum}.v4.f32 ${sum}.acc::f32.v4.f16x2 ${sum}.acc::f32.v4.bf16x2)
set(store multimem.st.relaxed.sys.global.v4.f32)
set(flag multimem.st.release.sys.global.b64)
set(fence fence.proxy.alias)

set(types float32 float16 bfloat16)
foreach(type instruction IN ZIP_LISTS types sums)
  foreach(protocol reduce_multicast reduce_staged)
    expect_in(${protocol}_${type} ${instruction} ${flag} "${fence}.*${sum}.*${store}.*${fence}")
  endforeach()
endforeach()
expect_in(move_multicast_any ${flag} "${fence}.*${store}.*${fence}")
expect_in(multicast_probe_any ${sums} "${fence}.*${sum}.*${store}.*${fence}")
