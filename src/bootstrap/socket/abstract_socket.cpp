#include "bootstrap/socket/abstract_socket.hpp"

#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <ios>
#include <utility>

#include "support/errors.hpp"

namespace symmem::detail {
namespace {

constexpr int kSocketFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;

/// Unlike std::hash, the same in every build.
std::uint64_t fnv1a(std::string_view text) {
  std::uint64_t hash = 0xcbf29ce484222325;
  for (const char byte : text) hash = (hash ^ static_cast<unsigned char>(byte)) * 0x100000001b3;
  return hash;
}

/// Calls bind() or connect(), and says whether it succeeded.
bool call_with_name(int (*call)(int, const sockaddr*, socklen_t), const UniqueFd& socket,
                    std::string_view name) {
  sockaddr_un address{AF_UNIX, {}};
  // The leading zero byte makes the name abstract.
  const std::size_t copied = name.copy(&address.sun_path[1], sizeof(address.sun_path) - 1);
  return call(socket.get(), reinterpret_cast<const sockaddr*>(&address),
              static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + copied)) == 0;
}

UniqueFd open_socket() {
  UniqueFd socket =
      UniqueFd::opened_by([] { return ::socket(AF_UNIX, SOCK_STREAM | kSocketFlags, 0); });
  if (!socket) fail_with_errno("open a socket to the other ranks");
  return socket;
}

/// Empty unless the other end is this user's.
UniqueFd if_same_user(UniqueFd socket) {
  const std::optional<ucred> peer = peer_of(socket.get());
  return peer && peer->uid == ::geteuid() ? std::move(socket) : UniqueFd();
}

}  // namespace

std::optional<ucred> peer_of(int socket) noexcept {
  ucred peer{};
  socklen_t length = sizeof(peer);
  if (::getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &length) != 0) return std::nullopt;
  return peer;
}

std::string socket_name(std::string_view key, int rank) {
  return concat("symmem-", std::hex, fnv1a(concat(::geteuid(), '/', key)), '-', std::dec, rank);
}

UniqueFd listen_at(std::string_view name) {
  UniqueFd socket = open_socket();
  if (!call_with_name(::bind, socket, name)) {
    if (errno == EADDRINUSE) return {};
    fail_with_errno("name a socket for the other ranks");
  }
  if (::listen(socket.get(), SOMAXCONN) != 0) fail_with_errno("listen for the other ranks");
  return socket;
}

UniqueFd connect_to(std::string_view name) {
  UniqueFd socket = open_socket();
  if (!call_with_name(::connect, socket, name)) {
    if (errno == ECONNREFUSED || errno == EAGAIN || errno == EINTR) return {};
    fail_with_errno("connect to another rank");
  }
  return if_same_user(std::move(socket));
}

UniqueFd accept_from(const UniqueFd& listener) {
  UniqueFd socket = UniqueFd::opened_by(
      [&] { return ::accept4(listener.get(), nullptr, nullptr, kSocketFlags); });
  if (!socket) {
    if (errno == EAGAIN || errno == ECONNABORTED || errno == EINTR) return {};
    fail_with_errno("accept a connection from another rank");
  }
  return if_same_user(std::move(socket));
}

}  // namespace symmem::detail
