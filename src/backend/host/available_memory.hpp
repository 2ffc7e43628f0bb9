#pragma once

#include <cstddef>

namespace symmem::detail {

/// How much more memory this process can take before the kernel would kill something: the least of
/// what the machine and its control group have left. The largest size_t if neither says.
std::size_t available_memory();

}  // namespace symmem::detail
