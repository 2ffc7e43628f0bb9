#pragma once

// Allocation functions with the signatures that PyTorch's pluggable allocator loads by name. They
// take from one pool per device, on the backend that the variables choose. For C and C++.

#include <stddef.h>  // NOLINT(modernize-deprecated-headers): this header is C too.

#ifdef __cplusplus
#include <symmem/pool.hpp>

namespace symmem {

/// The pool behind symmem_alloc() for the device: the one to pass to Group::register_pool().
SYMMEM_API Pool allocator_pool(Device device);

}  // namespace symmem

extern "C" {
#endif

/// `device` is a CUDA ordinal, or -1 for host memory, and `stream` a cudaStream_t. Null on failure.
__attribute__((visibility("default"))) void* symmem_alloc(size_t bytes, int device, void* stream);

/// Returns the memory to its pool. Does nothing with a pointer that symmem_alloc() did not give.
__attribute__((visibility("default"))) void symmem_free(void* pointer, size_t bytes, int device,
                                                        void* stream);

/// Why this thread's last call of the two failed; empty if it did not.
__attribute__((visibility("default"))) const char* symmem_allocator_error(void);

#ifdef __cplusplus
}
#endif
