// DeepSpeed's shared-memory all-reduce as an operator library. Its sources define the operators,
// and this file makes one of the set-up, which they offer only to a Python module.

#include <csrc/cpu/comm/shm.cpp>

// Both sources have variables of these names.
#define world_rank interface_rank
#define world_size interface_size
#define is_initialized is_interface_initialized
#include <csrc/cpu/comm/shm_interface.cpp>

TORCH_LIBRARY_FRAGMENT(deepspeed, library) {
  library.def("initialize", [](std::string name, int64_t ranks, int64_t rank) {
    std::string port = "0";
    shm_initialize(static_cast<int>(ranks), static_cast<int>(rank), name.data(), port.data());
  });
}
