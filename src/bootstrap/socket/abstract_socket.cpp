#include "bootstrap/socket/abstract_socket.hpp"

#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <cerrno>
#include <cstddef>
#include <cstdint>
#include <ios>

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

class Address {
 public:
  explicit Address(std::string_view name) {
    address_.sun_family = AF_UNIX;
    // The leading zero byte makes the name abstract.
    const std::size_t copied = name.copy(&address_.sun_path[1], sizeof(address_.sun_path) - 1);
    length_ = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1 + copied);
  }

  [[nodiscard]] const sockaddr* get() const { return reinterpret_cast<const sockaddr*>(&address_); }
  [[nodiscard]] socklen_t length() const { return length_; }

 private:
  sockaddr_un address_ = {};
  socklen_t length_ = 0;
};

UniqueFd open_socket() {
  UniqueFd socket =
      UniqueFd::opened_by([] { return ::socket(AF_UNIX, SOCK_STREAM | kSocketFlags, 0); });
  if (!socket) fail_with_errno("open a socket to the other ranks");
  return socket;
}

bool is_same_user(const UniqueFd& socket) {
  ucred peer{};
  socklen_t length = sizeof(peer);
  return ::getsockopt(socket.get(), SOL_SOCKET, SO_PEERCRED, &peer, &length) == 0 &&
         peer.uid == ::geteuid();
}

}  // namespace

std::string socket_name(std::string_view key, int rank) {
  return concat("symmem-", std::hex, fnv1a(concat(::geteuid(), '/', key)), '-', std::dec, rank);
}

UniqueFd listen_at(std::string_view name) {
  UniqueFd socket = open_socket();
  const Address address(name);
  if (::bind(socket.get(), address.get(), address.length()) != 0) {
    if (errno == EADDRINUSE) return {};
    fail_with_errno("name a socket for the other ranks");
  }
  if (::listen(socket.get(), SOMAXCONN) != 0) fail_with_errno("listen for the other ranks");
  return socket;
}

UniqueFd connect_to(std::string_view name) {
  UniqueFd socket = open_socket();
  const Address address(name);
  if (::connect(socket.get(), address.get(), address.length()) != 0) {
    if (errno == ECONNREFUSED || errno == EAGAIN || errno == EINTR) return {};
    fail_with_errno("connect to another rank");
  }
  if (!is_same_user(socket)) return {};
  return socket;
}

UniqueFd accept_from(const UniqueFd& listener) {
  UniqueFd socket = UniqueFd::opened_by(
      [&] { return ::accept4(listener.get(), nullptr, nullptr, kSocketFlags); });
  if (!socket) {
    if (errno == EAGAIN || errno == ECONNABORTED || errno == EINTR) return {};
    fail_with_errno("accept a connection from another rank");
  }
  if (!is_same_user(socket)) return {};
  return socket;
}

}  // namespace symmem::detail
