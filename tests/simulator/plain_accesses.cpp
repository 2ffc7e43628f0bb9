#include <cstddef>

#include "simulator/memory.hpp"

// Protocols also use plain loads and stores, which no machine sees. kernels.cpp is compiled with
// -fsanitize=thread so that each calls one of these, in place of the sanitizer's own library.

// NOLINTBEGIN(readability-identifier-naming): the compiler dictates the names.
extern "C" {

void __tsan_init() {}

void __tsan_read_range(void* at, std::size_t bytes) {
  using namespace symmem::sim;
  if (position_of(at) < sizeof(arena)) memory.note_read(at, bytes);
}

void __tsan_write_range(void* at, std::size_t bytes) {
  using namespace symmem::sim;
  if (position_of(at) < sizeof(arena)) memory.note_write(at, bytes);
}

#define SYMMEM_ACCESSES_OF(bytes)      \
  void __tsan_read##bytes(void* at) {  \
    __tsan_read_range(at, bytes);      \
  }                                    \
  void __tsan_write##bytes(void* at) { \
    __tsan_write_range(at, bytes);     \
  }
SYMMEM_ACCESSES_OF(1)
SYMMEM_ACCESSES_OF(2)
SYMMEM_ACCESSES_OF(4)
SYMMEM_ACCESSES_OF(8)
SYMMEM_ACCESSES_OF(16)
#undef SYMMEM_ACCESSES_OF
}
// NOLINTEND(readability-identifier-naming)
