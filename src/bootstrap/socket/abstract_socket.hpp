#pragma once

#include <sys/socket.h>

#include <optional>
#include <string>
#include <string_view>

#include "support/unique_fd.hpp"

// Unix sockets in the abstract namespace: they need no directory, and vanish with their process.
// Anyone on the host may use such a name, so both ends check the other's user.
namespace symmem::detail {

/// Who is at the other end of any Unix socket.
std::optional<ucred> peer_of(int socket) noexcept;

/// Where `rank` of the meeting called `key` listens. Differs from user to user.
std::string socket_name(std::string_view key, int rank);

/// Empty if the name is taken.
UniqueFd listen_at(std::string_view name);
/// Empty if no process of this user takes connections there just now.
UniqueFd connect_to(std::string_view name);
/// Empty if no connection waits, or if the next one was another user's.
UniqueFd accept_from(const UniqueFd& listener);

}  // namespace symmem::detail
