#pragma once

#include <functional>
#include <memory>
#include <optional>

#include <symmem/export.hpp>
#include <symmem/types.hpp>

// How peers tell a process that has exited with status 0 from one that has died. Both just hang up.
namespace symmem::detail {

/// Asks the kernel about the process at the other end of a socket, which must be ending, and is
/// given `patience` to get there. Before Linux 6.16 it forgets once the process has been reaped.
[[nodiscard]] std::optional<bool> has_exited_normally(int socket, Duration patience) noexcept;

/// For where the kernel does not tell: notes in each of this process's teams that it is about to
/// exit normally. exit(0) does so. The teams go on working.
SYMMEM_API void note_normal_exit() noexcept;

/// The same with any status, while a store still works: Python's do not at the exit itself.
SYMMEM_API void note_coming_exit() noexcept;

/// While the result lives, both of those call `hook`.
[[nodiscard]] std::shared_ptr<const void> at_exit(std::function<void(bool is_normal)> hook);

}  // namespace symmem::detail
