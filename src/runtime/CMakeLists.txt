symmem_add_layer(symmem_runtime
  SOURCES nvtx.cpp queued_work.cpp runtime.cpp vendor_library.cpp host/host_runtime.cpp
          cuda/cuda_runtime.cpp cuda/driver.cpp cuda/gpu.cpp
  USES symmem_support ${CMAKE_DL_LIBS})
