#pragma once

#include <cstddef>
#include <span>

#include <symmem/types.hpp>

// Set-up writes to memory of either kind. They are complete on return, and wait for none of the
// caller's streams.
namespace symmem::detail {

void write_now(Device device, std::byte* destination, std::span<const std::byte> source);
void zero_now(Device device, std::byte* destination, std::size_t bytes);

}  // namespace symmem::detail
