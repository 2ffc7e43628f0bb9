# Read by find_package(symmem); defines symmem::symmem.

include("${CMAKE_CURRENT_LIST_DIR}/symmem-targets.cmake")

# The headers need C++20 in .cu files too. Older CMakes do not know that nvcc has it.
if(CMAKE_VERSION VERSION_LESS 3.25.2)
  set_property(TARGET symmem::symmem PROPERTY INTERFACE_COMPILE_OPTIONS
               "$<$<COMPILE_LANG_AND_ID:CUDA,NVIDIA>:-std=c++20>")
else()
  set_property(TARGET symmem::symmem APPEND PROPERTY INTERFACE_COMPILE_FEATURES cuda_std_20)
endif()
