#pragma once

#include <cstdint>

// What waiting loops need to know of the calling thread's InterruptScope.
namespace symmem::detail {

/// Shorter waits do not ask, which keeps the check off their path.
inline constexpr std::uint64_t kLongWaitNs = 10'000'000;

[[nodiscard]] bool can_be_interrupted() noexcept;
/// Asks the scope, if it is time to.
[[nodiscard]] bool is_interrupted() noexcept;
void throw_if_interrupted();
/// Whether the scope's check is what called the library, from within one of its waits.
[[nodiscard]] bool is_inside_wait() noexcept;

}  // namespace symmem::detail
