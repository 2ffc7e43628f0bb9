symmem_add_layer(symmem_driver
  SOURCES driver.cpp fatbin.cpp gpu.cpp queued_work.cpp vendor_library.cpp
  USES symmem_support ${CMAKE_DL_LIBS})

if(SYMMEM_NVCC)
  set(fatbin ${CMAKE_CURRENT_BINARY_DIR}/kernels.fatbin)
  symmem_compile_cuda(${fatbin} ${PROJECT_SOURCE_DIR}/src/exec/cuda/kernels.cu
                      -fatbin ${SYMMEM_NVCC_ARCHITECTURE_FLAGS})
  set_source_files_properties(fatbin.cpp PROPERTIES
    COMPILE_DEFINITIONS SYMMEM_FATBIN="${fatbin}" OBJECT_DEPENDS ${fatbin})
endif()
