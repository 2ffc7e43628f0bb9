#pragma once

#include "runtime/cuda/driver.hpp"

// The fake driver's exports, declared from the library's own list so that the two cannot differ.
namespace symmem::fake {

using namespace detail::cu;

#define SYMMEM_DECLARE(name, suffix, ...) extern "C" Result name(__VA_ARGS__) __asm__(#name suffix);
SYMMEM_CUDA_FUNCTIONS(SYMMEM_DECLARE)
SYMMEM_CUDA_MULTICAST_FUNCTIONS(SYMMEM_DECLARE)
#undef SYMMEM_DECLARE

/// Whether the switch has room for one more multicast object.
bool has_multicast_slot();

inline constexpr std::size_t kGranularity = std::size_t{2} << 20;

}  // namespace symmem::fake
