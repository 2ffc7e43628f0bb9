#include "bootstrap/socket/link.hpp"

#include <sys/socket.h>

#include <array>
#include <cerrno>
#include <cstdint>
#include <cstring>
#include <span>

#include "support/errors.hpp"
#include "support/wire.hpp"

namespace symmem::detail {
namespace {

// The kind, the step and the message's length. Every version of the library must keep this layout,
// so that ranks of different versions can shake hands and report the difference.
constexpr std::size_t kHeaderBytes = sizeof(FrameKind) + 2 * sizeof(std::uint64_t);

/// What sendmsg() and recvmsg() take, with room for a descriptor.
struct Packet : msghdr {
  explicit Packet(std::span<char> bytes) : msghdr{}, data{bytes.data(), bytes.size()} {
    msg_iov = &data;
    msg_iovlen = 1;
    msg_control = control.data();
    msg_controllen = control.size();
  }

  iovec data;
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control = {};
};

ssize_t write_some(int socket, std::span<char> bytes, const UniqueFd* descriptor) {
  Packet packet(bytes);
  if (descriptor == nullptr) {
    packet.msg_controllen = 0;
  } else {
    cmsghdr* rights = CMSG_FIRSTHDR(&packet);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    rights->cmsg_len = CMSG_LEN(sizeof(int));
    const int number = descriptor->get();
    std::memcpy(CMSG_DATA(rights), &number, sizeof(number));
  }
  return ::sendmsg(socket, &packet, MSG_DONTWAIT | MSG_NOSIGNAL);
}

/// Attaches to `frame` the descriptor that came with the bytes, if one did.
ssize_t read_some(int socket, std::span<char> bytes, Frame& frame) {
  Packet packet(bytes);
  const StandardDescriptorGuard guard;
  const ssize_t count = ::recvmsg(socket, &packet, MSG_DONTWAIT | MSG_CMSG_CLOEXEC);
  if (count <= 0) return count;

  if ((packet.msg_flags & MSG_CTRUNC) != 0) frame.lost_descriptor = true;
  const cmsghdr* rights = CMSG_FIRSTHDR(&packet);
  if (rights == nullptr || rights->cmsg_type != SCM_RIGHTS) return count;
  // The buffer's padding has room for a second descriptor, which must not leak.
  for (std::size_t at = 0; CMSG_LEN(at + sizeof(int)) <= rights->cmsg_len; at += sizeof(int)) {
    int number = -1;
    std::memcpy(&number, CMSG_DATA(rights) + at, sizeof(number));
    frame.message.descriptor = std::make_shared<const UniqueFd>(number);
    if (!*frame.message.descriptor) frame.lost_descriptor = true;
  }
  return count;
}

}  // namespace

void Link::send(const Frame& frame) {
  outbox_.push_back(
      {encode(frame.kind, frame.step, frame.message.bytes), frame.message.descriptor});
  flush();
}

void Link::flush() {
  is_throttled_ = false;
  while (!outbox_.empty()) {
    Outgoing& next = outbox_.front();
    const ssize_t count = write_some(socket_.get(), std::span(next.bytes).subspan(next.written),
                                     next.descriptor.get());
    if (count >= 0) {
      next.descriptor.reset();  // It has gone with the first byte.
      next.written += static_cast<std::size_t>(count);
      if (next.written == next.bytes.size()) outbox_.pop_front();
    } else if (errno == EAGAIN) {
      return;
    } else if (errno == ETOOMANYREFS || errno == ENOBUFS || errno == ENOMEM) {
      // A user may have only `ulimit -n` descriptors in flight. Peers make room as they read.
      is_throttled_ = true;
      return;
    } else if (errno == EPIPE || errno == ECONNRESET) {
      outbox_.clear();  // The link ends only once the peer's last frames have been read.
    } else if (errno != EINTR) {
      const int number = errno;
      outbox_.pop_front();  // It would hold up the cancellation that reports this.
      fail_with_errno("send to another rank", number);
    }
  }
}

std::optional<Frame> Link::receive(std::size_t max_bytes) {
  if (has_ended_ || !fill(kHeaderBytes)) return std::nullopt;
  std::uint64_t length = 0;
  decode(incoming_.bytes, incoming_.frame.kind, incoming_.frame.step, length);
  if (length > max_bytes) {
    has_ended_ = true;
    return std::nullopt;
  }
  if (!fill(kHeaderBytes + length)) return std::nullopt;

  Incoming complete = std::exchange(incoming_, {});
  complete.frame.message.bytes = std::move(complete.bytes.erase(0, kHeaderBytes));
  return std::move(complete.frame);
}

bool Link::fill(std::size_t count) {
  if (incoming_.bytes.size() < count) incoming_.bytes.resize(count);
  while (incoming_.filled < count) {
    // Reading past the frame's end could take the next frame's descriptor.
    const auto rest = std::span(incoming_.bytes).first(count).subspan(incoming_.filled);
    const ssize_t got = read_some(socket_.get(), rest, incoming_.frame);
    if (got > 0) {
      incoming_.filled += static_cast<std::size_t>(got);
    } else if (got == 0 || errno == ECONNRESET) {
      has_ended_ = true;
      return false;
    } else if (errno == EAGAIN) {
      return false;
    } else if (errno != EINTR) {
      fail_with_errno("receive from another rank");
    }
  }
  return true;
}

}  // namespace symmem::detail
