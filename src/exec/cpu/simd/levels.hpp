#pragma once

#include "exec/cpu/simd/kernels.hpp"

// Each is defined by one build of level.cpp, on the architecture that has it.
namespace symmem::detail::simd {

extern const Kernels kAvx512;
extern const Kernels kAvx2;
extern const Kernels kSse2;
extern const Kernels kNeon;

}  // namespace symmem::detail::simd
