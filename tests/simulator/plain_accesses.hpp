#pragma once

#include <cstddef>

// Protocols also use plain loads and stores, which no machine sees. kernels.cpp is compiled with
// -fsanitize=thread so that each calls a function here, in place of the sanitizer's own library.
// One source of a program includes this, and defines these two.
namespace symmem::sim {

void note_plain_read(const void* at, std::size_t bytes);
void note_plain_write(const void* at, std::size_t bytes);

}  // namespace symmem::sim

// NOLINTBEGIN(readability-identifier-naming, misc-definitions-in-headers): the compiler calls them.
extern "C" {

void __tsan_init() {}

void __tsan_read_range(void* at, std::size_t bytes) {
  symmem::sim::note_plain_read(at, bytes);
}

void __tsan_write_range(void* at, std::size_t bytes) {
  symmem::sim::note_plain_write(at, bytes);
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
// NOLINTEND(readability-identifier-naming, misc-definitions-in-headers)
