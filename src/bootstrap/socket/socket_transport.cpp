#include "bootstrap/socket/socket_transport.hpp"

#include <poll.h>

#include <cerrno>
#include <optional>

#include "support/errors.hpp"

namespace symmem::detail {

void SocketTransport::progress(std::chrono::milliseconds patience) {
  std::vector<pollfd> sockets;
  std::vector<int> peers;
  for (int peer = 0; peer < std::ssize(links_); ++peer) {
    const Link& link = links_[peer];
    if (!is_attached(peer) || link.has_ended()) continue;
    pollfd socket{link.descriptor(), POLLIN, 0};
    if (!link.is_flushed() && !link.is_throttled()) socket.events |= POLLOUT;
    sockets.push_back(socket);
    peers.push_back(peer);
  }

  // A signal must not cut this short: callers rely on having seen all that has arrived.
  for (int wait = static_cast<int>(patience.count());
       ::poll(sockets.data(), sockets.size(), wait) < 0; wait = 0) {
    if (errno != EINTR) fail_with_errno("wait for other ranks");
  }

  for (std::size_t i = 0; i < sockets.size(); ++i) {
    Link& link = links_[peers[i]];
    if (sockets[i].revents != 0) {
      while (std::optional<Frame> frame = link.receive(kMaxMessageBytes)) {
        inbox(peers[i]).push_back(std::move(*frame));
      }
    }
    link.flush();
  }
}

}  // namespace symmem::detail
