add_custom_target(examples)
foreach(name hello first mismatch ring own_all_reduce packet_all_reduce jacobi recovery)
  add_executable(example_${name} ${name}.cpp)
  target_link_libraries(example_${name} PRIVATE symmem::symmem)
  target_compile_options(example_${name} PRIVATE -O1)
  add_dependencies(examples example_${name})
endforeach()

find_package(OpenMP COMPONENTS CXX)
if(OpenMP_CXX_FOUND)
  add_executable(example_openmp openmp.cpp)
  target_link_libraries(example_openmp PRIVATE symmem::symmem OpenMP::OpenMP_CXX)
  add_dependencies(examples example_openmp)
endif()

# The same sources as CUDA programs.
if(SYMMEM_NVCC)
  set(library_folder ${CMAKE_LIBRARY_OUTPUT_DIRECTORY})
  foreach(name own_all_reduce packet_all_reduce jacobi)
    set(program ${CMAKE_RUNTIME_OUTPUT_DIRECTORY}/example_${name}_cuda)
    symmem_compile_cuda(${program} ${CMAKE_CURRENT_SOURCE_DIR}/${name}.cpp
                        -x cu ${SYMMEM_NVCC_ARCHITECTURE_FLAGS}
                        -L${library_folder} -lsymmem -Xlinker -rpath=${library_folder})
    list(APPEND programs ${program})
  endforeach()
  add_custom_target(examples_cuda ALL DEPENDS ${programs})
  add_dependencies(examples_cuda symmem)
  add_dependencies(examples examples_cuda)
endif()
