symmem_add_layer(symmem_backend
  SOURCES choice.cpp links.cpp together.cpp
          cuda/cuda_backend.cpp cuda/fabric_trial.cpp cuda/links.cpp cuda/multicast.cpp
          cuda/remapper.cpp cuda/vmm.cpp
          host/host_backend.cpp
          nccl/communicator.cpp nccl/nccl_api.cpp nccl/nccl_backend.cpp
          nvshmem/arena.cpp nvshmem/nvshmem_api.cpp nvshmem/nvshmem_backend.cpp nvshmem/world.cpp
  USES symmem_bootstrap symmem_runtime)
target_compile_definitions(symmem_backend PRIVATE SYMMEM_HAS_KERNELS=$<BOOL:${SYMMEM_NVCC}>)
