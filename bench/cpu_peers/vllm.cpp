// vLLM's shared-memory collectives as an operator library, without the rest of its CPU extension.

#include <torch/library.h>

#include <csrc/cpu/shm.cpp>

TORCH_LIBRARY(vllm_shm, library) {
  library.def("init_shm_manager", &init_shm_manager);
  library.def("join_shm_manager", &join_shm_manager);
  library.def("shm_allreduce(int handle, Tensor! data) -> ()");
  library.def("shm_all_gather(int handle, Tensor data, Tensor! output) -> ()");
  library.def("shm_gather(int handle, Tensor data, Tensor[](a!)? outputs, int dst) -> ()");
  library.impl("shm_allreduce", torch::kCPU, &shm_allreduce);
  library.impl("shm_all_gather", torch::kCPU, &shm_all_gather);
  library.impl("shm_gather", torch::kCPU, &shm_gather);
}
