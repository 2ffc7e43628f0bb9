# Stand-ins for the vendors' libraries, under the real names, each in a folder of its own so that a
# test chooses which of them dlopen finds. See control.hpp.
function(symmem_add_fake target file version)
  cmake_parse_arguments(ARG "" "" "SOURCES;USES" ${ARGN})
  add_library(${target} SHARED ${ARG_SOURCES})
  target_include_directories(${target} PUBLIC ${PROJECT_SOURCE_DIR}/tests
                             ${PROJECT_SOURCE_DIR}/include ${PROJECT_SOURCE_DIR}/src ${PROJECT_BINARY_DIR}/src)
  target_link_libraries(${target} PRIVATE ${ARG_USES} Threads::Threads)
  target_compile_options(${target} PRIVATE -O1)
  target_link_options(${target} PRIVATE LINKER:--exclude-libs,ALL LINKER:--no-undefined)
  set_target_properties(${target} PROPERTIES
    OUTPUT_NAME ${file} SOVERSION ${version} CXX_VISIBILITY_PRESET default
    LIBRARY_OUTPUT_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/${file})
endfunction()

symmem_add_fake(symmem_fake_cuda cuda 1
  SOURCES bookkeeping.cpp gpu_memory.cpp cuda/devices.cpp cuda/kernels.cpp cuda/multicast.cpp
          cuda/ordinary_memory.cpp cuda/streams.cpp cuda/virtual_memory.cpp
  USES symmem_simd symmem_bootstrap)
add_custom_command(TARGET symmem_fake_cuda POST_BUILD
  COMMAND ${CMAKE_COMMAND} -E create_symlink libcuda.so.1
          $<TARGET_FILE_DIR:symmem_fake_cuda>/libnvidia-ml.so.1)
symmem_add_fake(symmem_fake_nccl nccl 2 SOURCES nccl.cpp USES symmem_fake_cuda)
symmem_add_fake(symmem_fake_nvshmem nvshmem_host 3 SOURCES nvshmem.cpp USES symmem_fake_cuda)
