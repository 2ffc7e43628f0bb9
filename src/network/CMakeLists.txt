symmem_add_layer(symmem_network
  SOURCES mpi_engine.cpp nccl_engine.cpp topology.cpp
  USES symmem_backend)
# It only sets transfers up; the engines move the bytes.
target_compile_options(symmem_network PRIVATE -O1)
