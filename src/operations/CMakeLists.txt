# Each folder is a family of operations, and is found here without being listed.
file(GLOB sources CONFIGURE_DEPENDS */*.cpp)
list(REMOVE_ITEM sources ${SYMMEM_SELFTEST_SOURCES} ${SYMMEM_BENCHMARK_SOURCES})
symmem_add_layer(symmem_operations SOURCES ${sources} USES symmem_group)

symmem_add_layer(symmem_program SOURCES program.cpp USES symmem_bootstrap symmem_simd)
target_include_directories(symmem_program PUBLIC ${PROJECT_BINARY_DIR}/src)

file(GLOB headers CONFIGURE_DEPENDS RELATIVE ${PROJECT_SOURCE_DIR}/src */protocol.hpp)
foreach(header IN ITEMS protocol/common.hpp ${headers})
  string(REGEX REPLACE "^[a-z]+/([a-z0-9_]+).*" "\\1" family ${header})
  string(APPEND includes "#include \"${header}\"\n")
  string(APPEND modules " X(${family})")
  string(APPEND protocols " SYMMEM_PROTOCOLS_${family}(X)")
  if(SYMMEM_NVCC)
    set(fatbin ${CMAKE_CURRENT_BINARY_DIR}/${family}.fatbin)
    # A reduction has a kernel for each type and algorithm, so much alike that they pack well.
    symmem_compile_cuda(${fatbin} ${PROJECT_SOURCE_DIR}/src/exec/cuda/kernels.cu
                        -DSYMMEM_FAMILY=${family} "-DSYMMEM_FAMILY_HEADER=<${header}>"
                        -fatbin -Xfatbin=-compress-all ${SYMMEM_NVCC_ARCHITECTURE_FLAGS})
    list(APPEND fatbins ${fatbin})
  endif()
endforeach()
file(CONFIGURE OUTPUT protocols.hpp CONTENT "#pragma once

${includes}
#define SYMMEM_MODULES(X)${modules}
#define SYMMEM_PROTOCOLS(X)${protocols}
")

if(SYMMEM_NVCC)
  set_source_files_properties(program.cpp PROPERTIES OBJECT_DEPENDS "${fatbins}"
    COMPILE_DEFINITIONS SYMMEM_KERNELS_FOLDER="${CMAKE_CURRENT_BINARY_DIR}")
endif()
