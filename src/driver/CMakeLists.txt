symmem_add_layer(symmem_driver
  SOURCES driver.cpp fatbin.cpp gpu.cpp nvtx.cpp queued_work.cpp vendor_library.cpp
  USES symmem_support ${CMAKE_DL_LIBS})

if(SYMMEM_NVCC)
  foreach(name reducing floating moving)
    set(fatbin ${CMAKE_CURRENT_BINARY_DIR}/${name}.fatbin)
    symmem_compile_cuda(${fatbin} ${PROJECT_SOURCE_DIR}/src/exec/cuda/${name}.cu
                        -fatbin ${SYMMEM_NVCC_ARCHITECTURE_FLAGS})
    list(APPEND fatbins ${fatbin})
  endforeach()
  set_source_files_properties(fatbin.cpp PROPERTIES OBJECT_DEPENDS "${fatbins}"
    COMPILE_DEFINITIONS SYMMEM_FATBIN_FOLDER="${CMAKE_CURRENT_BINARY_DIR}")
endif()
