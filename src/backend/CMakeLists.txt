symmem_add_layer(symmem_backend
  SOURCES choice.cpp cuda/cuda_backend.cpp cuda/virtual_memory.cpp host/available_memory.cpp
          host/host_backend.cpp
  USES symmem_bootstrap symmem_driver)
